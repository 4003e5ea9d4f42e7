"""All that tensors, variables, `map` and checkpoints need of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from device_thread.cancellation import CancellationManager
from parallel_device.rules.topology import Topology
from parallel_device.runtime.backend import Storage
from parallel_device.runtime.step import Member, this_thread


class Core(ABC):
    """One device's topology, storage and steps. Its fields never change once it is in use.

    Each device has one core, so values belong to the same device if they have the same core.
    """

    topology: Topology
    storage: Storage
    maps: Iterator[int]
    """Numbers the calls of `map`, `map_reduce` and `map_tasks`, for `rng()`. `next` is atomic."""
    owner: Callable[[], Any]
    """A weak reference to the device as users know it, which ends its threads when it is dropped.

    So whatever keeps a core for later, as a tensor does, must keep `owner()` too.
    """

    def running_member(self) -> Member | None:
        """The one of its devices whose code is running, also if that is in a step of another's."""
        member = this_thread.member
        while member is not None and member.step.topology is not self.topology:
            member = member.step.enclosing
        return member

    @abstractmethod
    def run(
        self,
        call: str,
        fn: Callable[..., Any],
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        cancellation: CancellationManager | None = None,
    ) -> Any:
        """`execute` for the library's own steps, which take no step id. Messages name `call`."""

    @abstractmethod
    def collect(self, call: str, fn: Callable[..., Any], *args: Any) -> list[Any]:
        """As `run`, but return a plain list of whatever each device returned."""
