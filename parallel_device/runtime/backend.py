"""The seam between a step and whatever runs its devices.

Matching, diagnosis and the choice among errors are no business of a backend's.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from parallel_device.runtime import state

if TYPE_CHECKING:
    from parallel_device.runtime.step import Step


class Backend(ABC):
    """Starts devices and ends them."""

    @abstractmethod
    def launch(self, step: Step) -> None:
        """Have every member's `run` called on its device."""

    @abstractmethod
    def wait(self, step: Step) -> None:
        """Return once the step is over, enforcing its timeout. Called again after a Ctrl-C."""

    def commit(self, step: Step) -> None:
        """Make a successful step's assignments last: all of them or, after a Ctrl-C, none."""
        state.commit(step.members)

    @abstractmethod
    def close(self) -> None:
        """End the devices, which are idle, and wait for that."""

    @abstractmethod
    def signal_close(self) -> None:
        """Ask the devices to end. The collector calls this, so it takes no lock."""
