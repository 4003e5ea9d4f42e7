"""Everything that fixes one run of a program."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal[
    "error",
    "deadlock",
    "mismatch",
    "buffering",
    "nondeterminism",
    "device_count",
    "recovery",
    "hang",
]
Layout: TypeAlias = int | tuple[tuple[str, int], ...]
"""A count of devices, or a mesh's axes."""

HOST = -1


class Moment(NamedTuple):
    """When a choice is made, in terms that other devices' progress does not shift."""

    rank: int  # the device that was running; `HOST` at the start of a step
    points: int  # how many switching points it has passed, or how many steps the host has begun
    repeat: int  # how many choices it has had since the last of them


Script: TypeAlias = tuple[tuple[Moment, int], ...]
"""A schedule as its departures from the plain one: at these moments, run these ranks."""


class Seeded(NamedTuple):
    """A schedule that a strategy draws."""

    strategy: int  # its place in `strategies.STRATEGIES`
    seed: int
    length: int  # about how many choices a run has


class Injection(NamedTuple):
    """Where a failure is injected. Steps count from 0, the library's own too."""

    step: int
    rank: int
    call: int


@dataclass(frozen=True)
class Trial:
    """One run. With the defaults it is the plain one, with which others are compared."""

    devices: Layout
    seed: int  # of the program's `rng()`
    lines: bool = False  # whether devices also switch between lines
    buffered: bool = True
    schedule: Script | Seeded = ()
    injection: Injection | None = None

    @property
    def count(self) -> int:
        """How many devices there are."""
        devices = self.devices
        return devices if isinstance(devices, int) else math.prod(size for _, size in devices)

    def plain(self) -> "Trial":
        """The run on the same devices with nothing varied."""
        return Trial(self.devices, self.seed, self.lines)
