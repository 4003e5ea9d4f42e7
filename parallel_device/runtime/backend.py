"""The seam between a step and whatever runs its devices.

Matching, diagnosis and the choice among errors are no business of a backend's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from parallel_device.rules import aliasing
from parallel_device.rules.foreign import Library
from parallel_device.runtime import state
from parallel_device.runtime.step import Step

Result = TypeVar("Result")


class Storage:
    """How data and functions reach the devices. Those in this process need no carrying."""

    def place(self, components: Sequence[Any], library: Library | None) -> tuple[Any, ...]:
        """What a tensor holds for these components, which arrive as arrays of `library`."""
        if library is not None and library.is_mutable:
            return tuple(aliasing.unshared(components))
        return tuple(components)

    def fetch(self, held: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inverse of `place`."""
        return held

    def coordinator(self, fn: Callable[[], Result]) -> Callable[[], Result]:
        """Mark a step's function that needs the host's memory. It must `delegate` the real work."""
        return fn

    def delegate(self, fn: Callable[..., Result], *args: Any) -> Result:
        """In a coordinator, call `fn` on the device itself."""
        return fn(*args)


class Backend(Storage, ABC):
    """Starts devices and ends them."""

    is_local = True  # device code runs in this process
    is_under_stress = False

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
