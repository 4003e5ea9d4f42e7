"""Recording what each device does, and when."""

from __future__ import annotations

import threading
from collections import deque
from types import TracebackType
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from device_thread.errors import Cancelled, brief
from parallel_device.runtime import sites

if TYPE_CHECKING:
    from parallel_device.runtime.member import Member

MAX_EVENTS = 200_000
"""A recording keeps the latest so many, since a failure comes last."""
MAX_TEXT = 200
"""The characters that are kept of a name, a call or an error."""

Kind: TypeAlias = Literal["step", "span", "chunk", "call", "wait"]
"""Steps, spans and chunks are the user's code. A call is ours, and a wait is its idle part."""
Ending: TypeAlias = Literal["ok", "failed", "cancelled", "running"]


class Event(NamedTuple):
    """A stretch of one device's time. Those of one device nest."""

    rank: int
    kind: Kind
    name: str
    start: float
    end: float
    step_id: int | None
    site: sites.Site | None
    ending: Ending
    detail: str  # the call with its options, or the error


class Recorder:
    """The events of one `with device.trace(...)` block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards both fields below
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._count = 0

    def add(self, event: Event) -> None:
        """Record an event."""
        with self._lock:
            self._events.append(event)
            self._count += 1

    def snapshot(self) -> tuple[list[Event], int]:
        """The events, outer before inner, and how many older ones were dropped."""
        with self._lock:
            events, count = list(reversed(self._events)), self._count
        # An outer event is added last, so this order also holds between events of equal times.
        return sorted(events, key=lambda event: (event.start, -event.end)), count - len(events)


class Span:
    """A context manager that records its block, if the member's step is being traced."""

    __slots__ = ("detail", "kind", "member", "name", "site", "start")

    def __init__(
        self, member: Member, kind: Kind, name: str, site: sites.Site | None = None
    ) -> None:
        self.member = member
        self.kind = kind
        self.name = name
        self.site = site
        self.detail = ""

    def __enter__(self) -> None:
        member = self.member
        if member.step.recorders:
            self.start = member.step.backend.now(member)
            member.spans.append(self)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self.member.step.recorders:
            if error is None:
                close(self.member, self, "ok")
            elif isinstance(error, Cancelled):
                close(self.member, self, "cancelled")
            else:
                self.detail = f"{self.detail}\n{brief(error)}".strip()
                close(self.member, self, "failed")


def close(member: Member, span: Span, ending: Ending) -> None:
    """Record a span that is still open, and first any inside it that were left open."""
    step = member.step
    end = step.backend.now(member)
    # Under the lock, because the host closes the spans of a member that it abandons.
    with step.lock:
        if span not in member.spans:
            return
        first = member.spans.index(span)
        closed, member.spans[first:] = member.spans[first:], []
    for each in reversed(closed):
        name, detail = each.name[:MAX_TEXT], each.detail[:MAX_TEXT]
        event = Event(
            member.rank, each.kind, name, each.start, end, step.id, each.site, ending, detail
        )
        for recorder in step.recorders:
            recorder.add(event)
