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
    "shared_write",
]
"""Tokens refer to these by position."""
Layout: TypeAlias = int | tuple[tuple[str, int], ...]
"""A count of devices, or a mesh's axes."""

HOST = -1
MISS = -1
"""The answer that a poll finds nothing, or that a receive is withdrawn."""


class Moment(NamedTuple):
    """When a choice is made, in terms that other devices' progress does not shift."""

    rank: int  # the device that was running; `HOST` at the start of a step
    points: int  # how many switching points it has passed, or how many steps the host has begun
    repeat: int  # how many choices it has had since the last of them


Script: TypeAlias = tuple[tuple[Moment, int], ...]
"""A schedule as its departures from the plain one: at these moments, run these ranks."""


class Asked(NamedTuple):
    """Which question is meant: a device's receives, probes and polls count from 0 in each step."""

    step: int
    rank: int
    number: int


Answers: TypeAlias = tuple[tuple[Asked, int], ...]
"""These questions wait until they can have these answers. The others get their plain ones."""


class Seeded(NamedTuple):
    """A schedule that a strategy draws."""

    strategy: int  # its place in `strategies.STRATEGIES`
    seed: int
    length: int  # about how many choices a run has


class Injection(NamedTuple):
    """Where a failure is injected. Steps count from 0, the library's own too."""

    step: int
    rank: int  # `HOST` for a `save` or a `load` that comes before that step
    call: int  # among the device's in the step, or among the host's in the run


@dataclass(frozen=True)
class Trial:
    """One run. With the defaults it is the plain one, with which others are compared."""

    devices: Layout
    seed: int  # of the program's `rng()`
    lines: bool = False  # whether devices also switch between lines
    buffered: bool = True
    schedule: Script | Seeded = ()
    injections: tuple[Injection, ...] = ()
    late: bool = False  # whether the schedule decides when messages arrive; or else they do at once
    answers: Answers = ()  # if so, and unless the schedule is drawn
    never_buffered: bool = False  # not even in the plain run
    misses: int = 0  # if late and not 0, each loop of polls misses so often if it can

    @property
    def count(self) -> int:
        """How many devices there are."""
        devices = self.devices
        return devices if isinstance(devices, int) else math.prod(size for _, size in devices)

    def plain(self) -> "Trial":
        """The run on the same devices with nothing varied."""
        never = self.never_buffered
        return Trial(self.devices, self.seed, self.lines, not never, never_buffered=never)
