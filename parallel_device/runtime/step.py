"""One call of one function on all devices, and each device's part in it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from device_thread.cancellation import CancellationManager
from device_thread.errors import (
    Cancelled,
    DeadlineExceededError,
    FailedPreconditionError,
    MismatchError,
    Precedence,
    precedence,
)
from device_thread.gate import WOKEN_AT_ONCE, Gate
from device_thread.thread import SHORT_GRACE
from parallel_device.rules.topology import Topology
from parallel_device.runtime.clock import REAL_CLOCK, Clock, CrowdedClock
from parallel_device.runtime.failures import diagnosis, stacks
from parallel_device.runtime.failures.records import Alias, CallRecord, MemberRecord
from parallel_device.runtime.matching.matcher import LocalMatcher, Matcher
from parallel_device.runtime.matching.transport import SHARED_MEMORY, Transport
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.waits import Waits

T = TypeVar("T")
Task: TypeAlias = tuple[Context, Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""What one device runs: context variables, function, args and kwargs."""


@dataclass(frozen=True)
class StepConfig:
    """What all steps of one `ParallelDevice` share."""

    topology: Topology
    seed: int
    grace: float


class Step(Waits):
    """The state that the devices of one step share: who still runs, and when and why to stop."""

    members: Sequence[Member]
    stuck_advice = ""  # a backend that has any sets it before the devices run

    def __init__(
        self,
        config: StepConfig,
        timeout: float,
        cancellation: CancellationManager | None,
        enclosing: Member | None,
    ) -> None:
        super().__init__(config.topology)
        if config.topology.size > WOKEN_AT_ONCE:
            self.clock = CrowdedClock()
        self.config = config
        self.timeout = timeout
        self.enclosing = enclosing  # the device whose code started this step, if any
        self.origin = stacks.caller(2)
        self.changed = Gate()  # opens for whoever waits for the step, when it stops or is over
        # Set before any device runs:
        self.id: int | None = None  # the library's own steps have none
        self.keeps_results = False  # they become tensors, and so can stay on the devices
        self.transport: Transport = SHARED_MEMORY
        self.interrupted = False  # only ever set, by the host
        # Guarded by the lock, and also read without it:
        self.errors: list[tuple[Precedence, BaseException]] = []
        self.matcher: Matcher | None = None  # made on first use
        self.over = False  # every member has finished or been abandoned
        self.give_up_at = math.inf  # on the real clock
        self._followers: CancellationManager | None = None  # holds the callbacks of `on_stop`
        # What stops it from outside:
        self.cancellation: CancellationManager | None = None
        self._link: int | None = None  # the token of its `stop` with the enclosing step
        if cancellation is not None:
            # A child is told first, so a slow callback of the caller's cannot hold up the stop.
            self.cancellation = CancellationManager(cancellation)
            self._token = self.cancellation.register(self.stop)
            if self._token is None:
                self.stop()
        if enclosing is not None:
            self._link = enclosing.step.on_stop(self.stop)
            if self._link is None:
                self.stop()

    @property
    def title(self) -> str:
        """What messages call this step."""
        return "the step" if self.id is None else f"step {self.id}"

    @property
    def depth(self) -> int:
        """How many steps of other devices enclose it."""
        return 0 if self.enclosing is None else self.enclosing.step.depth + 1

    @property
    def reason(self) -> object:
        """What the caller's manager was cancelled with, if it was."""
        return self.cancellation and self.cancellation.reason

    @property
    def must_unwind(self) -> bool:
        """Whether it is stopped, or is cancelled and the canceller is on its way to stop it."""
        return self.stopped or (self.cancellation is not None and self.cancellation.is_cancelled)

    def assign(self, tasks: Iterable[Task]) -> None:
        """Give each device its task."""
        self.members = [Member(self, rank, task) for rank, task in enumerate(tasks)]
        self._unfinished = len(self.members)

    def use_clock(self, clock: Clock) -> None:
        """Have another clock keep the time. No device may be running yet."""
        with self._lock:
            self.clock = clock
            if self.stopped:  # just now, before there was a clock to tell
                clock.stop()

    def open_matcher(self) -> Matcher:
        """The matcher, which a step without collectives and messages never needs."""
        with self._lock:
            self.matcher = self.matcher or LocalMatcher(self, self.transport)
            return self.matcher

    # Stopping

    def stop(
        self,
        error: BaseException | None = None,
        *,
        ranked: Precedence | None = None,
        patience: float | None = None,
    ) -> None:
        """Cancel every device. Those that still run after `patience` seconds are abandoned."""
        with self._lock:
            if self.over and ranked is not Precedence.INTERRUPT:
                return
            if error is not None:
                self.errors.append((precedence(error) if ranked is None else ranked, error))
            self._halt(patience)
        self._tell_followers()

    def interrupt(self, error: BaseException, patience: float = SHORT_GRACE) -> None:
        """Stop because `error`, such as Ctrl-C, was raised in the host."""
        self._note_stacks()
        self.interrupted = True
        self.stop(error, ranked=Precedence.INTERRUPT, patience=patience)

    def expire(self, why: str | None = None) -> None:
        """Stop because the timeout has run out, or some other limit that `why` explains."""
        late = self._note_stacks()
        self.stop(DeadlineExceededError(why or self.overdue(late)), patience=SHORT_GRACE)

    def overdue(self, late: Iterable[int]) -> str:
        """Say that the timeout ran out while these ranks were running."""
        return (
            f"{self.title} did not finish within timeout={self.timeout:g} s. "
            f"Still running: {self.topology.listing(late)}"
        )

    def discard(self) -> None:
        """Count it as stopped even if it is over, because the host could not finish it."""
        with self._lock:
            self.stopped = True
        self._tell_followers()

    def on_stop(self, callback: Callable[[], object]) -> int | None:
        """Have `callback` run after a stop. If it is too late, return `None` for a token."""
        if self.must_unwind:
            self.stop()  # the canceller may not have got round to it yet
            return None
        with self._lock:
            self._followers = self._followers or CancellationManager()
            return None if self.stopped else self._followers.register(callback)

    def remove_on_stop(self, token: int | None) -> None:
        """Take a callback back, unless it is too late."""
        if self._followers is not None:
            self._followers.try_deregister(token)

    def abandon(self, members: Sequence[Member]) -> None:
        """Give up on those of these members that still run."""
        self._note_stacks()
        with self._lock:
            left = [member for member in members if not member.finished]
            for member in left:
                member.abandoned = True
            self._unfinished = sum(not (m.finished or m.abandoned) for m in self.members)
            self.over = not self._unfinished
        for observer in self.observers:
            for member in left:
                observer.on_abandon(member.rank)

    def dispose(self) -> None:
        """Let go of all data, and break every cycle, so that nothing waits for the collector."""
        if self.cancellation is not None:
            self.cancellation.try_deregister(self._token)
        if self.enclosing is not None:
            self.enclosing.step.remove_on_stop(self._link)
        for member in self.members:
            member.task = member.result = member.error = member.cancelled_in = None
            member.started = None
            member.recent.clear()
            member.features.clear()
        if self.matcher is not None:
            self.matcher.close()
        with self._lock:
            errors = self.errors  # they may hold users' objects, so they go after the lock
            self.members, self.errors, self.matcher = (), [], None
            self.clock, self.observers, self.transport = REAL_CLOCK, (), SHARED_MEMORY
            self.referee = None
        del errors

    def _finish(self, member: Member) -> None:
        """Note that a member has returned or raised."""
        with self._lock:
            if member.abandoned:
                return
            member.finished = True
            self._unfinished -= 1
            if not self.stopped:
                # Before the mailbox is read, so that a message is either in it or is refused.
                self.returned.add(member.rank)
                unread = self.matcher and self.matcher.unread_by(member.rank)
                if unread and not self.tolerates(str(unread)):
                    self.errors.append((precedence(unread), unread))
                    self._halt()
                elif self._blocked and (
                    len(self._blocked) == self._unfinished or self._is_missed(member.rank)
                ):
                    self._end_hopeless_waits()
            if not self._unfinished:
                self.over = True
                self.changed.open()
                return
        if self.stopped:
            self._tell_followers()

    def _halt(self, patience: float | None = None) -> None:
        # Ctrl-C may cut this short in a host that waits for the step, which then calls it again.
        super()._halt()
        patience = self.config.grace if patience is None else patience
        self.give_up_at = min(self.give_up_at, time.monotonic() + patience)
        self.changed.open()

    def _started_by(self, rank: int) -> Iterable[Operation[Any]]:
        return self.members[rank].started or ()

    def _tell_followers(self) -> None:
        if self._followers is not None:
            self._followers.start_cancel()

    def _note_stacks(self) -> list[int]:
        """Record where the running members are, and return their ranks."""
        members = self.members
        found = stacks.of_threads([member.thread_id for member in members])
        late = []
        with self._lock:
            for member, stack in zip(members, found, strict=True):
                if not member.finished and member.rank not in self._blocked:
                    member.stack = stack
                    late.append(member.rank)
        return late


class Restriction(NamedTuple):
    """Device code that is `inside` something in which it cannot count on its siblings."""

    inside: str
    any_device: bool = False  # it must also give the same result whichever device runs it
    piece: tuple[int, int] | None = None  # the numbers of a map, and of its chunk or task
    for_all: bool = False  # it works for all devices, perhaps in a process with no device's values

    def refusal(self, call: str) -> FailedPreconditionError:
        """The error for a call that is not allowed there."""
        why = (
            "any device may be the one to run" if self.any_device else "devices do not run together"
        )
        return FailedPreconditionError(
            f"{call} cannot be called inside {self.inside}, which {why}. "
            "Call it in a function that you pass to device.execute."
        )

    def require_values(self, what: str) -> None:
        """Refuse `what`, which has a value on each device, where no device's is at hand."""
        if self.for_all:
            raise FailedPreconditionError(
                f"{what} cannot be used inside {self.inside}, which works for all devices at once. "
                "Read it beforehand, and capture the plain value."
            )


class Member(MemberRecord):
    """A device within a step. Its own thread owns the fields, except where a comment says."""

    span = ""  # the name of the innermost that is open
    alias: Alias | None = None  # for the calls that it makes now

    def __init__(self, step: Step, rank: int, task: Task | None) -> None:
        super().__init__(rank)
        self.step = step
        self.task = task
        self.thread_id: int | None = None
        self.result: Any = None
        self.restriction: Restriction | None = None
        self.started: dict[Operation[Any], None] | None = None  # those not yet waited for, in order
        self.finished = False  # written under the step's lock
        self.features: dict[type, Any] = {}  # what variables, generators and the like keep here

    def feature(self, kind: type[T]) -> T:
        """This device's own `kind()`, which is made on first use and lasts as long as the step."""
        if kind not in self.features:
            self.features[kind] = kind()
        found: T = self.features[kind]
        return found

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
        self.step._finish(self)

    def fail(self, error: BaseException) -> None:
        """Stop the step because of `error`, and keep it unless this device has a better one."""
        if not isinstance(error, Cancelled):
            ranked = precedence(error, after_cancelled=self.cancelled_in is not None)
            earlier = self.error  # it holds users' objects, which must not end under the lock
            with self.step._lock:
                if not self.abandoned and (earlier is None or ranked < self.precedence):
                    self.caught = self.caught and earlier is None
                    self.error, self.precedence = error, ranked
        elif self.cancelled_in is None:
            self.cancelled_in = CallRecord(self.rank, "its own code", stacks.raised_at(error))
        self.step.stop()

    def fail_as(self, record: MemberRecord) -> None:
        """Stop the step, and take on what this device has recorded in another process."""
        earlier = self.error  # as in `fail`
        with self.step._lock:
            if self.abandoned:
                return
            self.error, self.precedence = record.error, record.precedence
            self.cancelled_in, self.recent = record.cancelled_in, record.recent
        del earlier
        self.step.stop()

    def _run_task(self, setup: Callable[[], object] | None) -> None:
        # A frame of its own, so that the arguments are dropped before the host is told.
        __tracebackhide__ = True
        task, self.task = self.task, None
        if task is None:  # abandoned before it began
            return
        if setup is not None:
            restriction, self.restriction = self.restriction, INITIALIZER
            setup()
            self.restriction = restriction
        context, fn, args, kwargs = task
        observers = self.step.observers
        for observer in observers:
            observer.on_begin(self.rank)
        try:
            self.result = context.run(fn, *args, **kwargs)
            if self.started and not self.step.must_unwind:
                calls = [operation.call for operation in self.started]
                forgotten = diagnosis.explain_forgotten(self.step.topology, calls)
                if not self.step.tolerates(forgotten):
                    raise MismatchError(forgotten)
        except BaseException as error:
            for observer in observers:
                observer.on_return(self.rank, error)
            raise
        for observer in observers:
            observer.on_return(self.rank, None)


INITIALIZER = Restriction("an initializer")


class _ThreadState(threading.local):
    # Not a context variable: a thread that device code starts is no device.
    member: Member | None = None


this_thread = _ThreadState()
