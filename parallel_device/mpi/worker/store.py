"""What a worker holds for its host. The host's pickles call these functions as they load."""

from typing import Any, cast

from parallel_device.host.tensors.tensor import ParallelTensor, make_tensor
from parallel_device.host.tensors.variable import Variable, empty_variable
from parallel_device.rules.topology import Topology
from parallel_device.runtime.backend import Backend
from parallel_device.runtime.step import Step


class Here(Backend):
    """A worker's stand-in for the host's device, and for its backend. It starts nothing."""

    _topology: Topology  # set once, before the first step

    @property
    def _backend(self) -> Backend:
        return self

    def launch(self, step: Step) -> None:
        raise NotImplementedError("steps start on the host")

    def wait(self, step: Step) -> None:
        raise NotImplementedError("steps start on the host")

    def close(self) -> None:
        """The worker ends with its process."""

    def signal_close(self) -> None:
        """The worker ends with its process."""

    def __repr__(self) -> str:
        return "<the host's MpiDevice>"


here = Here()
held: dict[int, Any] = {}
"""Arrays and variables by key. Each use is one step, and only finished ones are freed."""


def array(key: int) -> Any:
    """A tensor's component."""
    return held[key]


def variable(key: int, differs: bool) -> Variable:
    """This rank's part of a variable. Only for a chunk does the host find out if it `differs`."""
    found: Variable = held.setdefault(key, empty_variable(cast(Any, here)))
    found._cell.differs_elsewhere = differs
    return found


def tensor(components: list[Any]) -> ParallelTensor:
    """A captured tensor, with phantoms for the other ranks."""
    made = make_tensor(cast(Any, here), components)
    made._replicated = True  # where that matters, the host has checked it
    return made
