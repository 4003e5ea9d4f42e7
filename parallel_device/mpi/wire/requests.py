"""What the host sends with each function that a worker is to run."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from parallel_device.mpi.wire.packing import Packed
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.step import Restriction


class History(NamedTuple):
    """Serial numbers of steps. Each request has them, so no message depends on an earlier one."""

    current: int
    committed: int  # the last step whose assignments last
    abandoned: int  # the last in which the host gave up on this worker's thread


@dataclass
class RunRequest:
    """What the host says about an execution, besides its function."""

    history: History
    freed: list[int]
    path: list[str]
    folder: str | None  # the host's working directory
    step_id: int | None
    origin: stacks.Site | None
    restriction: Restriction | None
    keeps_result: bool
    traced: bool
    errstate: Any
    initializer: Packed | None
