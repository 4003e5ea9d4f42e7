"""What a worker holds for its host. The host's pickles call these functions as they load."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from device_thread.errors import FailedPreconditionError
from parallel_device.host.core import Core
from parallel_device.host.tensors.tensor import ParallelTensor, make_tensor
from parallel_device.host.tensors.variable import Variable, empty_variable
from parallel_device.runtime.backend import Storage


class WorkerCore(Core):
    """The core of a worker's tensors and variables. It also stands in for their `device`.

    The host's first message sets `topology`, before any step.
    """

    def __init__(self) -> None:
        self.storage = Storage()
        self.owner = weakref.ref(self)

    def run(
        self, call: str, fn: Callable[..., Any], *args: Any, kwargs: Mapping[str, Any] | None = None
    ) -> NoReturn:
        raise FailedPreconditionError(
            f"{call} needs a step of the MpiDevice, which only the host can start. In a worker, "
            "use tensors and variables on the device's own thread."
        )

    def collect(self, call: str, fn: Callable[..., Any], *args: Any) -> NoReturn:
        self.run(call, fn, *args)

    def __repr__(self) -> str:
        return "<the host's MpiDevice>"


core = WorkerCore()
held: dict[int, Any] = {}
"""Arrays and variables by key. Each use is atomic, and only finished ones are freed."""


def array(key: int) -> Any:
    """A tensor's component."""
    return held[key]


def variable(key: int, differs: bool) -> Variable:
    """This rank's part of a variable. Only for a chunk does the host find out if it `differs`."""
    found: Variable = held.setdefault(key, empty_variable(core))
    found._cell.differs_elsewhere = differs
    return found


def tensor(components: list[Any]) -> ParallelTensor:
    """A captured tensor, with phantoms for the other ranks."""
    made = make_tensor(core, components)
    made._replicated = True  # where that matters, the host has checked it
    return made
