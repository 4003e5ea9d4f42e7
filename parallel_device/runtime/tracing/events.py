"""Recording what each device does, and when."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from types import TracebackType
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from device_thread.errors import Cancelled, brief
from parallel_device.runtime.failures import stacks

if TYPE_CHECKING:
    from parallel_device.runtime.member import Member

MAX_EVENTS = 200_000
"""A recording keeps the latest so many, since a failure comes last."""
MAX_TEXT = 200
"""The characters that are kept of a name, a call or an error."""

Kind: TypeAlias = Literal["step", "span", "chunk", "call", "wait"]
"""Steps, spans and chunks are the user's code. A call is ours, and a wait is its idle part."""
Ending: TypeAlias = Literal["ok", "failed", "cancelled", "running"]

_numbers = itertools.count()


class Event(NamedTuple):
    """A stretch of one device's time. Those of one device nest."""

    rank: int
    kind: Kind
    name: str
    start: float
    end: float
    step_id: int | None
    site: stacks.Site | None
    ending: Ending
    detail: str  # the call with its options, and the error on a line of its own
    depth: int  # how many events of its device enclose it
    number: int  # counts up as events begin, which orders those that begin at one instant


class Recorder:
    """The events of one `with device.trace(...)` block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the fields below
        self._open: set[Span] = set()
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._count = 0

    def begin(self, span: Span) -> None:
        """Note that a span is open."""
        with self._lock:
            self._open.add(span)

    def end(self, span: Span, event: Event) -> None:
        """Record what has become of an open span."""
        with self._lock:
            self._open.discard(span)
            self._events.append(event)
            self._count += 1

    def add(self, event: Event) -> None:
        """Record an event from another process, which began after all that are here."""
        with self._lock:
            self._events.append(event._replace(number=next(_numbers)))
            self._count += 1

    def snapshot(self) -> tuple[list[Event], int]:
        """The events in the order in which they began, and how many older ones were dropped.

        Spans that are still open are among them, as running until now.
        """
        with self._lock:
            events, dropped = list(self._events), self._count - len(self._events)
            # Inner ones read the clock first, so that they end within their outer ones.
            for span in sorted(self._open, key=lambda span: -span.number):
                events.append(span.event(span.member.step.pace.now(span.member), "running"))
        events.sort(key=lambda event: (event.start, event.number))
        return events, dropped


class Span:
    """A context manager that records its block, if the member's step is being traced."""

    __slots__ = ("depth", "detail", "kind", "member", "name", "number", "site", "start")

    def __init__(
        self, member: Member, kind: Kind, name: str, site: stacks.Site | None = None
    ) -> None:
        self.member = member
        self.kind = kind
        self.name = name
        self.site = site
        self.detail = ""

    def __enter__(self) -> None:
        member = self.member
        if member.step.recorders:
            self.start = member.step.pace.now(member)
            self.depth, self.number = len(member.spans), next(_numbers)
            for recorder in member.step.recorders:
                recorder.begin(self)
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
                close(self.member, self, "failed", brief(error))

    def event(self, end: float, ending: Ending, error: str = "") -> Event:
        """The record of this span. A long call is cut short to leave room for its error."""
        detail = self.detail[:MAX_TEXT]
        if error:
            detail = f"{detail[: max(MAX_TEXT - len(error) - 1, 0)]}\n{error}".strip()[:MAX_TEXT]
        member = self.member
        return Event(
            member.rank,
            self.kind,
            self.name[:MAX_TEXT],
            self.start,
            end,
            member.step.id,
            self.site,
            ending,
            detail,
            self.depth,
            self.number,
        )


def close(member: Member, span: Span, ending: Ending, error: str = "") -> None:
    """Record a span that is still open, and first any inside it that were left open."""
    step = member.step
    # Under the lock, because the host closes the spans of a member that it abandons.
    with step.lock:
        if span not in member.spans:
            return
        first = member.spans.index(span)
        closed, member.spans[first:] = member.spans[first:], []
        end = step.pace.now(member)
    for each in reversed(closed):
        event = each.event(end, ending, error)
        for recorder in step.recorders:
            recorder.end(each, event)


def record_wait(member: Member, start: float, end: float) -> None:
    """Record a wait of a parked member, for a pace that knows when it began and ended."""
    if member.step.recorders:
        span = Span(member, "wait", "wait")
        span.start, span.depth, span.number = start, len(member.spans), next(_numbers)
        for recorder in member.step.recorders:
            recorder.end(span, span.event(end, "ok"))
