"""The seam between a step and whatever runs its devices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from parallel_device.runtime.member import Member
    from parallel_device.runtime.step import Step


class Backend(ABC):
    """Starts devices, and makes them wait. Matching and diagnosis are no business of its own."""

    crew_size = 1
    """How many members may work on one large collective at once."""
    buffer_bytes = 64 << 20
    buffer_messages = 10_000
    """What one sender may have in flight before `send` blocks."""

    @abstractmethod
    def launch(self, step: Step) -> None:
        """Have every member's `run` called on its device."""

    @abstractmethod
    def wait(self, step: Step) -> None:
        """Return once the step is over, enforcing its timeout. Called again after a Ctrl-C."""

    @abstractmethod
    def park(self, member: Member) -> None:
        """Block the calling member until `unpark`, which may have come already."""

    @abstractmethod
    def park_for(self, member: Member, seconds: float) -> bool:
        """As `park`, but return False after `seconds`."""

    @abstractmethod
    def unpark(self, member: Member) -> None:
        """End one `park`. It never blocks, and may be called under the step's lock."""

    @abstractmethod
    def now(self, member: Member) -> float:
        """The member's clock, in seconds."""

    @abstractmethod
    def close(self) -> None:
        """End the devices, which are idle, and wait for that."""

    @abstractmethod
    def signal_close(self) -> None:
        """Ask the devices to end. The collector calls this, so it takes no lock."""
