"""One call of one function on all devices: who still runs, who waits, and when to stop."""

from __future__ import annotations

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from device_thread.cancellation import CancellationManager
from device_thread.errors import Cancelled, DeadlineExceededError, Precedence, precedence
from device_thread.gate import Gate
from device_thread.thread import SHORT_GRACE
from parallel_device.rules.topology import Topology
from parallel_device.runtime.backend import Backend, Relay
from parallel_device.runtime.failures import diagnosis, stacks
from parallel_device.runtime.member import Member, Task
from parallel_device.runtime.pace import REAL_TIME, Pace
from parallel_device.runtime.tracing import events

if TYPE_CHECKING:
    from parallel_device.runtime.matching.mailboxes import Mailboxes
    from parallel_device.runtime.matching.meetings import Meeting


@dataclass(frozen=True)
class StepConfig:
    """What all steps of one `ParallelDevice` share."""

    topology: Topology
    backend: Backend
    seed: int
    grace: float


class Wait(ABC):
    """Something that only a sibling can bring about. Its methods run under the step's lock."""

    __slots__ = ()

    remedy: ClassVar[str | None] = None
    """What to do about a deadlock with such a wait in it, if the usual advice does not fit."""

    @abstractmethod
    def awaited(self) -> Collection[int]:
        """The ranks that it is waiting for."""

    @abstractmethod
    def is_hopeless(self, returned: Set[int]) -> bool:
        """Whether it can never end, now that these ranks have returned."""

    def check(self) -> None:  # noqa: B027 (most waits have nothing to check)
        """Raise the `MismatchError` that explains a hopeless wait better than a deadlock does."""


class Step:
    """The state that the devices of one step share."""

    relay: Relay | None = None  # where the siblings are in other processes
    keeps_results = False  # they become tensors, and so can stay on the devices
    pace: Pace = REAL_TIME  # a backend may set another, before any member runs

    def __init__(
        self,
        setting: StepConfig,
        timeout: float,
        cancellation: CancellationManager | None,
        enclosing: Member | None,
    ) -> None:
        self.config = setting
        self.topology = setting.topology
        self.backend = setting.backend
        self.timeout = timeout
        self.enclosing = enclosing  # the device whose code started this step, if any
        self.origin = stacks.caller(2)
        self.id: int | None = None  # set before it begins; the library's own steps have none
        self.name = ""  # in traces
        self.recorders: tuple[events.Recorder, ...] = ()
        self.members: list[Member] = []
        self.interrupted = False  # only ever set, by the host
        self.changed = Gate()  # opens for whoever waits for the step, when it stops or is over

        self.lock = threading.Lock()  # guards every field below; flags are also read without it
        self.stopped = False
        self.over = False  # every member has finished or been abandoned
        self.give_up_at = math.inf  # on the real clock
        self.errors: list[tuple[Precedence, BaseException]] = []  # that belong to no one device
        self.unfinished = setting.topology.size
        self.returned: set[int] = set()
        self.blocked: dict[int, Wait] = {}  # whoever removes a rank owes it the wake-up
        self.sleeping: set[int] = set()  # likewise; these count as running
        self.meetings: dict[str, Meeting] = {}
        self.mailboxes: Mailboxes | None = None

        self.cancellation = CancellationManager(cancellation)
        self._token = self.on_stop(self.stop)
        self._link = None
        if enclosing is not None:
            self._link = enclosing.step.on_stop(self.stop)
            if self._link is None:
                self.stop()

    @property
    def title(self) -> str:
        """What messages call this step."""
        return "the step" if self.id is None else f"step {self.id}"

    @property
    def must_unwind(self) -> bool:
        """Whether it is stopped, or is cancelled and the canceller is on its way to stop it."""
        return self.stopped or self.cancellation.is_cancelled

    def assign(self, tasks: Sequence[Task]) -> None:
        """Give each device its task."""
        self.members = [Member(self, rank, task) for rank, task in enumerate(tasks)]

    def on_stop(self, wake: Callable[[], object]) -> int | None:
        """Register `wake` with `cancellation`. Either it runs after a stop, or `stopped` is set."""
        token = self.cancellation.register(wake)
        if token is None:
            self.stop()  # the canceller may not have got round to it yet
        return token

    def block(self, member: Member, wait: Wait) -> None:
        """Under the lock, note that `member` is about to park until `wait` ends."""
        if self.stopped:
            raise Cancelled
        self.blocked[member.rank] = wait
        if len(self.blocked) == self.unfinished or wait.is_hopeless(self.returned):
            self._end_hopeless_waits()

    def release(self, rank: int) -> None:
        """Under the lock, end the wait of `rank`, unless a stop has ended it already."""
        if self.blocked.pop(rank, None) is not None:
            self.pace.unpark(self.members[rank])

    def finish(self, member: Member) -> None:
        """Note that a member has returned or raised."""
        with self.lock:
            if member.abandoned:
                return
            member.finished = True
            self.unfinished -= 1
            if not self.stopped:
                self.returned.add(member.rank)
                unread = self.mailboxes and self.mailboxes.unread_by(member.rank)
                if unread:
                    self.errors.append((precedence(unread), unread))
                    self._halt(self.config.grace)
                elif self.blocked:
                    self._end_hopeless_waits()
            if not self.unfinished:
                self.over = True
                self.changed.open()
                return
        if self.stopped:
            self.cancellation.start_cancel()

    def stop(
        self,
        error: BaseException | None = None,
        *,
        rank: Precedence | None = None,
        patience: float | None = None,
    ) -> None:
        """Cancel every device. Those that still run after `patience` seconds are abandoned."""
        with self.lock:
            if self.over and rank is not Precedence.INTERRUPT:
                return
            if error is not None:
                self.errors.append((precedence(error) if rank is None else rank, error))
            self._halt(self.config.grace if patience is None else patience)
        self.cancellation.start_cancel()

    def interrupt(self, error: BaseException, patience: float = SHORT_GRACE) -> None:
        """Stop because `error`, such as Ctrl-C, was raised in the host."""
        self._note_stacks()
        self.interrupted = True
        self.stop(error, rank=Precedence.INTERRUPT, patience=patience)

    def expire(self, why: str | None = None) -> None:
        """Stop because the timeout has run out, or some other limit that `why` explains."""
        late = self._note_stacks()
        error = DeadlineExceededError(
            why
            or f"{self.title} did not finish within timeout={self.timeout:g} s. "
            f"Still running: {self.topology.listing(late)}"
        )
        self.stop(error, patience=SHORT_GRACE)

    def abandon(self, members: Sequence[Member]) -> None:
        """Give up on those of these members that still run."""
        self._note_stacks()
        with self.lock:
            left = [member for member in members if not member.finished]
            for member in left:
                member.abandoned = True
            self.unfinished = sum(not (m.finished or m.abandoned) for m in self.members)
            self.over = not self.unfinished
        for member in left:
            for outermost in member.spans[:1]:
                events.close(member, outermost, "running")

    def dispose(self) -> None:
        """Let go of all data, and break every cycle, so that nothing waits for the collector."""
        self.cancellation.try_deregister(self._token)
        if self.enclosing is not None:
            self.enclosing.step.cancellation.try_deregister(self._link)
        for member in self.members:
            member.task = member.result = member.error = member.cancelled_in = None
            member.recent.clear()
            member.assigned.clear()
        with self.lock:
            # What may hold users' objects is dropped after the lock.
            dropped = self.errors, self.meetings, self.mailboxes
            self.members, self.errors, self.meetings, self.mailboxes = [], [], {}, None
            self.pace = REAL_TIME
        del dropped

    def _halt(self, patience: float) -> None:
        # Ctrl-C may cut this short on the host, which then calls it again. A second wake-up does
        # no harm, because nobody parks in a stopped step.
        self.stopped = True
        self.give_up_at = min(self.give_up_at, time.monotonic() + patience)
        for rank in (*self.blocked, *self.sleeping):
            self.members[rank].verdict = Cancelled()
            self.pace.unpark(self.members[rank])
        self.blocked.clear()
        self.sleeping.clear()
        self.pace.on_stop()
        self.changed.open()

    def _end_hopeless_waits(self) -> None:
        stuck = self.blocked
        if len(stuck) < self.unfinished:
            stuck = {rank: wait for rank, wait in stuck.items() if wait.is_hopeless(self.returned)}
        if stuck:
            kind, text = diagnosis.explain_stuck(self, stuck)
            # Each raises it from its own call, so that the traceback shows the user's line.
            for rank in list(stuck):
                self.members[rank].verdict = kind(text)
                self.release(rank)
            self._halt(self.config.grace)

    def _note_stacks(self) -> list[int]:
        """Record where the running members are, and return their ranks."""
        found = stacks.of_threads(member.thread_id for member in self.members)
        with self.lock:
            late = [m for m in self.members if not m.finished and m.rank not in self.blocked]
            for member in late:
                member.stack = found[member.rank]
        return [member.rank for member in late]
