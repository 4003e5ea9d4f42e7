"""What is remembered of calls, devices and steps, so that a failure can be explained."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from device_thread.errors import Precedence
from parallel_device.rules.mesh import Over
from parallel_device.rules.rule import Rule, spell
from parallel_device.rules.topology import Topology
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.advice import OURS, Advice

RECENT_CALLS = 16


@dataclass(slots=True)
class Way:
    """Where and when a simulated message went, for a trace to show. Whoever has the turn writes."""

    source: int
    sent: float
    to: int
    nbytes: int
    arrived: float | None = None


class Alias(NamedTuple):
    """A call of another API, on whose behalf a device makes ours. Users are shown only this."""

    name: str
    text: str  # with its options
    site: stacks.Site | None
    advice: Advice


class CallRecord:
    """One library call in device code. It outlives the call, so it holds none of the data."""

    options: Mapping[str, Any] = MappingProxyType({})  # of a call that is no collective
    awaits: "CallRecord | None" = None  # the started call that this one waits for
    rule: Rule | None = None  # of a collective
    over: Over = None
    label: str | None = None
    started = False  # by `start`, so that the caller goes on without its result
    way: Way | None = None  # of its message
    alias: Alias | None = None

    def __init__(self, rank: int, name: str, site: stacks.Site | None) -> None:
        self.rank = rank
        self.name = name
        self.site = site

    @property
    def title(self) -> str:
        """Its name as the user wrote it."""
        return self.alias.name if self.alias else self.name

    @property
    def advice(self) -> Advice:
        """The remedies for mistakes in it."""
        return self.alias.advice if self.alias else OURS

    @property
    def place(self) -> str:
        """The user's line, and for a wait also the line that started the operation."""
        started = f", started at {stacks.show(self.awaits.site)}" if self.awaits else ""
        return stacks.show(self.site) + started

    def __str__(self) -> str:
        if self.alias is not None:
            return self.alias.text
        if self.awaits is not None:
            return self.name
        options = self.rule.options() if self.rule else self.options
        return spell(self.name, {**options, "over": self.over, "label": self.label})


class MemberRecord:
    """How one device has fared in a step."""

    # Written by its own thread:
    cancelled_in: CallRecord | None = None  # where it first received `Cancelled`
    caught = False  # device code swallowed `error`
    # Written under the step's lock:
    precedence = 0  # of `error`
    stack: stacks.Stack | None = None  # where it was when time ran out

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.recent: deque[CallRecord] = deque(maxlen=RECENT_CALLS)  # written by its own thread
        # Written under the step's lock:
        self.error: BaseException | None = None
        self.abandoned = False


class StepRecord(Protocol):
    """How a step that is over has fared."""

    topology: Topology
    origin: stacks.Site | None  # the host's line
    stuck_advice: str  # what its backend can do about an abandoned thread
    errors: list[tuple[Precedence, BaseException]]  # those that belong to no one device

    @property
    def members(self) -> Sequence[MemberRecord]:
        """Its devices, by rank. There are none if it never began."""

    @property
    def title(self) -> str:
        """What messages call it."""

    @property
    def depth(self) -> int:
        """How many steps of other devices enclose it."""

    @property
    def reason(self) -> object:
        """What the caller's manager was cancelled with, if it was."""
