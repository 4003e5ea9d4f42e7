"""What the host sends with each function that a worker is to run, and what it gets back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parallel_device.mpi.wire.logs import LogSettings
from parallel_device.mpi.wire.packing import Packed
from parallel_device.mpi.wire.portable import Failure, RemoteCall
from parallel_device.mpi.wire.reports import Report
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.step import Restriction
from parallel_device.runtime.tracing.events import Event


class History(NamedTuple):
    """Serial numbers of steps. Each request has them, so no message depends on an earlier one."""

    current: int
    committed: int  # the last step whose assignments last
    abandoned: int  # the last in which the host gave up on this worker's thread
    failed: int  # the last that failed, after which the ranks must settle
    failures: int  # how many have


class Surroundings(NamedTuple):
    """What a worker takes over from the host's process."""

    path: list[str]
    folder: str | None  # the working directory
    errstate: Any
    jax_has_x64: bool  # without it, JAX cuts every 64-bit array that arrives to 32 bits
    logging: LogSettings
    reloads: dict[str, int]  # by module, how often it has been reloaded since the job began
    cells: dict[str, int]  # of a notebook, which errors name


class Shipment(NamedTuple):
    """Objects for one worker. Loading `body` finds that worker's own `parts` by their index."""

    body: Packed  # it gives the objects, and those among them whose use deserves a warning
    parts: list[Any]  # the key and the library of what the worker holds, or else a phantom
    uploads: Packed | None  # by key, the arrays that it does not hold yet


@dataclass
class RunRequest:
    """An execution."""

    history: History
    freed: list[int]
    surroundings: Surroundings
    step_id: int | None
    origin: stacks.Site | None
    restriction: Restriction | None
    keeps_result: bool
    traced: bool
    initializer: Shipment | None
    task: Shipment | None  # the function, args and kwargs; `None` for the last ones again
    more_args: Shipment | None  # those of a chunk


@dataclass
class Answer:
    """How an execution has ended."""

    result: Packed | None
    failure: Failure | None
    events: list[Event] = field(default_factory=list)
    # Without a failure:
    report: Report = field(default_factory=Report)
    recent: list[RemoteCall] = field(default_factory=list)  # for `outcomes`, if a sibling fails
    warnings: list[str] = field(default_factory=list)
