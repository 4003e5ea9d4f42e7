"""Turning what the devices of one step do into events."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any

from device_thread.errors import Cancelled, CancelledError, brief
from parallel_device.runtime.clock import Clock, Wait
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.observer import Observer
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Step
from parallel_device.runtime.tracing import events
from parallel_device.runtime.tracing.events import MAX_TEXT, Ending, Event, Kind, Recorder, Stretch

UNTRACED = contextlib.nullcontext()
"""Stands in for a span in a step that is not traced."""


def trace(step: Step, recorders: Sequence[Recorder], name: str) -> None:
    """Have a step that has yet to begin write to `recorders`, under the given name."""
    tracer = Tracer(step, recorders, name)
    step.observers += (tracer,)
    step.use_clock(_TracedClock(tracer, step.clock))


def tracer_of(step: Step) -> "Tracer | None":
    """The step's tracer, if it is traced."""
    for observer in step.observers:
        if isinstance(observer, Tracer):
            return observer
    return None


class Tracer(Observer):
    """Keeps the spans that are open in one step."""

    def __init__(self, step: Step, recorders: Sequence[Recorder], name: str) -> None:
        self.step = step
        self._recorders = tuple(recorders)
        self._name = name
        # Guards the fields below. Siblings end a device's operations, and the host its spans.
        self._lock = threading.Lock()
        self._nested: defaultdict[int, list[Span]] = defaultdict(list)  # by rank, outermost first
        self._operations: defaultdict[int, dict[CallRecord, Span]] = defaultdict(dict)
        self._latest: dict[int, float] = {}  # by rank; others write only while it is parked or gone

    def span(
        self, rank: int, kind: Kind, name: str, site: stacks.Site | None = None
    ) -> AbstractContextManager[None]:
        """A context manager that records its block."""
        return Span(self, rank, kind, name, site)

    def add_wait(self, rank: int, start: float, end: float, name: str = "wait") -> None:
        """Record a wait of a parked device, for a clock that knows when it began and ended."""
        span = Span(self, rank, "wait", name, None)
        start, end = (self._advance(rank, time) for time in (start, end))
        span.start, span.depth, span.number = start, len(self._nested[rank]), next(events.numbers)
        self._record([span], end, "ok")

    def add_ending(self, returns: Sequence[float], end: float, path: Sequence[Stretch]) -> None:
        """Record when each simulated device returned, when the step ended, and what led to that."""
        for rank, returned in enumerate(returns):
            if returned < end:
                self.add_wait(rank, returned, end, "idle")
        for recorder in self._recorders:
            recorder.extend_path(path)

    def add_remote(self, rank: int, remote: Iterable[Event], began: float) -> None:
        """Record a device's events from another process, whose times count from `began`."""
        for event in remote:
            depth = event.depth + len(self._nested[rank]) - 1
            placed = event._replace(start=began + event.start, end=began + event.end, depth=depth)
            for recorder in self._recorders:
                recorder.add(placed)

    def on_begin(self, rank: int) -> None:
        self.open(Span(self, rank, "step", self._name, self.step.origin))

    def on_return(self, rank: int, error: BaseException | None) -> None:
        self._close_all(rank, "cancelled", *_ending(error))

    def on_abandon(self, rank: int) -> None:
        self._close_all(rank, "running", "running")

    def on_call(self, call: CallRecord) -> None:
        name = f"start {call.title}" if call.started else call.title
        self.open(Span(self, call.rank, "call", name, call.site, call))
        if call.started:  # before it is posted, because from then on a sibling may end it
            self.open(Span(self, call.rank, "operation", call.title, call.site, call))

    def on_call_end(self, call: CallRecord, error: BaseException | None) -> None:
        for span in reversed(self._nested[call.rank].copy()):
            if span.call is call:
                self.close(span, *_ending(error))
                break
        # A start that raises has made no operation.
        if error is not None and (refused := self._take_operation(call)):
            for recorder in self._recorders:
                recorder.discard(refused)

    def on_complete(self, operations: Sequence[Operation[Any]]) -> None:
        for operation in operations:
            if operation.call.started and (span := self._take_operation(operation.call)):
                error = operation.error() if operation.error else None
                ending = _ending(Cancelled() if isinstance(error, CancelledError) else error)
                # With measured compute, a device's own clock can be ahead of the simulation's.
                self._record([span], max(span.start, self.step.clock.now(None)), *ending)

    def open(self, span: "Span") -> None:
        """Begin a span, on its device's thread."""
        span.start, span.number = self._now(span.rank), next(events.numbers)
        for recorder in self._recorders:
            recorder.begin(span)
        with self._lock:
            if span.kind == "operation" and span.call is not None:
                self._operations[span.rank][span.call] = span
            else:
                span.depth = len(self._nested[span.rank])
                self._nested[span.rank].append(span)

    def close(self, span: "Span", ending: Ending, error: str = "") -> None:
        """Record a span that is still open, and first any inside it that were left open."""
        with self._lock:
            nested = self._nested[span.rank]
            if span not in nested:
                return
            closed, nested[span.depth :] = nested[span.depth :], []
            end = self._now(span.rank)
        self._record(reversed(closed), end, ending, error)

    def _now(self, rank: int) -> float:
        return self._advance(rank, self.step.clock.now(rank))

    def _advance(self, rank: int, time: float) -> float:
        """Keep a device's times in order. A stop can take back the CPU time of a simulated one."""
        time = self._latest[rank] = max(time, self._latest.get(rank, time))
        return time

    def _take_operation(self, call: CallRecord) -> "Span | None":
        """The span of a started call, for the one thread that gets to end it."""
        with self._lock:
            return self._operations[call.rank].pop(call, None)

    def _close_all(self, rank: int, of_operations: Ending, ending: Ending, error: str = "") -> None:
        with self._lock:
            operations, outermost = self._operations.pop(rank, {}), self._nested[rank][:1]
        self._record(operations.values(), self._now(rank), of_operations)
        for span in outermost:
            self.close(span, ending, error)

    def _record(self, spans: Iterable["Span"], end: float, ending: Ending, error: str = "") -> None:
        for span in spans:
            event = span.event(end, ending, error)
            for recorder in self._recorders:
                recorder.end(span, event)


class Span:
    """An event that is being made. As a context manager, it lasts as long as its block."""

    start = 0.0
    depth = number = 0

    def __init__(
        self,
        tracer: Tracer,
        rank: int,
        kind: Kind,
        name: str,
        site: stacks.Site | None,
        call: CallRecord | None = None,
    ) -> None:
        self._tracer = tracer
        self.rank = rank
        self.kind = kind
        self.name = name
        self.site = site
        self.call = call

    def __enter__(self) -> None:
        self._tracer.open(self)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._tracer.close(self, *_ending(error))

    def so_far(self) -> Event:
        """The event, as running until now."""
        return self.event(self._tracer.step.clock.now(self.rank), "running")

    def event(self, end: float, ending: Ending, error: str = "") -> Event:
        """The record of this span. A long call is cut short to leave room for its error."""
        detail = "" if self.call is None else str(self.call.awaits or self.call)[:MAX_TEXT]
        if error:
            detail = f"{detail[: max(MAX_TEXT - len(error) - 1, 0)]}\n{error}".strip()[:MAX_TEXT]
        return Event(
            self.rank,
            self.kind,
            self.name[:MAX_TEXT],
            self.start,
            end,
            self._tracer.step.id,
            self.site,
            ending,
            detail,
            self.depth,
            self.number,
            (self.call.awaits or self.call).way if self.call else None,
        )


class _TracedClock(Clock):
    """A clock that keeps real time, with a span for each wait."""

    def __init__(self, tracer: Tracer, clock: Clock) -> None:
        self._tracer = tracer
        self._clock = clock

    def park(self, wait: Wait, seconds: float) -> bool:
        with self._tracer.span(wait.call.rank, "wait", "wait"):
            return self._clock.park(wait, seconds)

    def wake(self, wait: Wait) -> None:
        self._clock.wake(wait)


def _ending(error: BaseException | None) -> tuple[Ending, str]:
    if error is None:
        return "ok", ""
    return ("cancelled", "") if isinstance(error, Cancelled) else ("failed", brief(error))
