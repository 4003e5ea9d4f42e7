"""One device's part in one step, and the calls that it makes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from device_thread.errors import Cancelled, FailedPreconditionError, precedence
from device_thread.gate import Gate
from parallel_device.rules.rule import Rule, spell
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.tracing.events import Span

if TYPE_CHECKING:
    from parallel_device.runtime.state import Cell, Value
    from parallel_device.runtime.step import Step

Task: TypeAlias = tuple[Context, Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""What one device runs: context variables, function, args and kwargs."""

RECENT_CALLS = 16


class _ThreadState(threading.local):
    # Not a context variable: a thread that device code starts is no device.
    member: Member | None = None


this_thread = _ThreadState()


def current_member(call: str) -> Member:
    """The device on which the library function `call` was called."""
    member = this_thread.member
    if member is None:
        raise FailedPreconditionError(
            f"{call} works only in device code, on the device's own thread. "
            "Call it inside a function that you pass to device.execute."
        )
    if member.abandoned:
        raise Cancelled
    return member


def identified_member(call: str) -> Member:
    """As `current_member`, for calls whose result depends on which device makes them."""
    member = current_member(call)
    if member.anonymous:
        raise member.alone_error(call)
    return member


class Member:
    """A device within a step. Its own thread owns the fields, except where a comment says."""

    __slots__ = (
        "abandoned",
        "alone",
        "anonymous",
        "assigned",
        "cancelled_in",
        "caught",
        "error",
        "finished",
        "gate",
        "generators",
        "interceptor",
        "precedence",
        "rank",
        "recent",
        "recorded",
        "result",
        "routes",
        "spans",
        "stack",
        "step",
        "task",
        "thread_id",
        "verdict",
    )

    def __init__(self, step: Step, rank: int, task: Task) -> None:
        self.step = step
        self.rank = rank
        self.task: Task | None = task
        self.gate = Gate()
        self.thread_id: int | None = None
        self.result: Any = None
        self.recent: deque[Call] = deque(maxlen=RECENT_CALLS)
        self.cancelled_in: Call | None = None  # where it first received `Cancelled`
        self.alone: str | None = None  # what it is inside of, if that must not talk to siblings
        self.anonymous = False  # and if that must give the same result on any device
        self.routes: dict[str, int] = {}  # how many each group has made
        self.interceptor: Any = None  # an `Interceptor` of its collectives, inside `grad`
        self.recorded: dict[str, int] = {}  # how many of those each group has made
        self.assigned: dict[Cell, Value] = {}  # what lasts if the step succeeds
        self.generators: dict[str | None, Any] = {}
        self.caught = False  # device code swallowed `error`
        # Set by whoever ends this member's wait, before waking it: what the wait must raise.
        self.verdict: BaseException | None = None
        # Written under the step's lock:
        self.error: BaseException | None = None
        self.precedence = 0
        self.finished = False
        self.abandoned = False
        self.stack: tuple[stacks.Site, ...] | None = None  # where it was when time ran out
        self.spans: list[Span] = []  # the open ones, when traced; its own thread adds them freely

    def run(self, setup: Callable[[], object] | None = None) -> None:
        """Run the task on the calling thread, which is this device's."""
        self.thread_id = threading.get_ident()
        this_thread.member = self
        try:
            self._run_task(setup)
            self.caught = self.error is not None
        except BaseException as error:
            self.caught = self.error is not None and self.error is not error
            self.fail(stacks.trimmed(error))
        this_thread.member = None
        self.step.finish(self)

    def _run_task(self, setup: Callable[[], object] | None) -> None:
        # A frame of its own, so that the arguments are dropped before the host is told.
        __tracebackhide__ = True
        task, self.task = self.task, None
        if task is None:  # abandoned before it began
            return
        if setup is not None:
            self.alone = "an initializer"
            setup()
            self.alone = None
        if self.step.recorders:
            with Span(self, "step", self.step.name, self.step.origin):
                self._call(*task)
        else:
            self._call(*task)

    def _call(self, context: Context, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        __tracebackhide__ = True
        try:
            self.result = context.run(fn, *args, **kwargs)
        finally:
            self.step.pace.on_return(self)

    def fail(self, error: BaseException) -> None:
        """Stop the step because of `error`, and keep it unless this device has a better one."""
        if isinstance(error, Cancelled):
            self.cancelled_in = self.cancelled_in or Call.none(stacks.raised_at(error))
        else:
            rank = precedence(error, after_cancelled=self.cancelled_in is not None)
            with self.step.lock:
                if not self.abandoned and (self.error is None or rank < self.precedence):
                    self.caught = self.caught and self.error is None
                    self.error, self.precedence = error, rank
        self.step.stop()

    def park(self) -> None:
        """Wait to be woken, and raise the verdict if there is one."""
        self.step.pace.park(self)
        if self.verdict is not None:
            self.raise_verdict()

    def raise_verdict(self) -> None:
        """Raise what was decided for this member while it waited, if anything."""
        if self.verdict is not None:
            try:
                raise self.verdict
            finally:
                self.verdict = None

    def require_present(self) -> None:
        """Unwind a thread that has been abandoned: its step is over."""
        if self.abandoned:
            raise Cancelled

    def alone_error(self, call: str) -> FailedPreconditionError:
        """The refusal of a call that needs siblings, where they cannot be counted on."""
        why = (
            "any device may be the one to run" if self.anonymous else "devices do not run together"
        )
        return FailedPreconditionError(
            f"{call} cannot be called inside {self.alone}, which {why}. "
            "Call it in a function that you pass to device.execute."
        )


class Call:
    """One library call in device code, as a context manager. An error in it fails the step.

    It outlives the call as a record, so it holds none of the data.
    """

    __slots__ = ("member", "name", "options", "rule", "site", "span")

    def __init__(self, name: str, **options: Any) -> None:
        self.member = member = current_member(name)
        self.name = name
        self.options = options
        self.rule: Rule | None = None
        self.span: Span | None = None
        # `execute(pdev.all_reduce, t)` has no line on the device, so the host's stands in.
        self.site = stacks.caller(2) or member.step.origin

    @classmethod
    def none(cls, site: stacks.Site | None) -> Self:
        """A stand-in for where device code raised `Cancelled` by itself."""
        call = cls.__new__(cls)
        call.name, call.options, call.rule, call.site = "its own code", {}, None, site
        return call

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self.span is not None:
            self.span.detail = str(self)
            self.span.__exit__(kind, error, traceback)
        if error is not None:
            member = self.member
            if isinstance(error, Cancelled) and member.cancelled_in is None:
                member.cancelled_in = self
            member.fail(error)

    def record(self) -> None:
        """Show this call in `outcomes` and in traces."""
        member = self.member
        member.recent.append(self)
        if member.step.recorders:
            self.span = Span(member, "call", self.name, self.site)
            self.span.__enter__()

    def checkpoint(self, leaves: list[Any] | None = None) -> None:
        """The cancellation point. It comes after the checks, so that bad arguments are reported."""
        step = self.member.step
        step.pace.on_checkpoint(self, leaves)
        if step.must_unwind:
            raise Cancelled

    def __str__(self) -> str:
        return spell(self.name, (self.rule.options() if self.rule else {}) | self.options)
