"""The one place where device code blocks, and so the one that sees deadlocks."""

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

from device_thread.errors import Cancelled, DeadlockError, MismatchError
from device_thread.gate import Gate
from parallel_device.rules.topology import Topology
from parallel_device.runtime.clock import REAL_CLOCK, Clock, Wait
from parallel_device.runtime.failures import diagnosis
from parallel_device.runtime.failures.records import CallRecord, MemberRecord
from parallel_device.runtime.observer import Observer
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.referee import Referee

__tracebackhide__ = True  # pytest shows the user's call instead


class Waits:
    """The side of a step that operations see: who waits for what, and who has returned.

    A device that brings an operation about tells the step before it blocks or returns itself. So
    when all unfinished devices are blocked, nothing more can happen, and no timer is needed.
    """

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        # Set before any device runs:
        self.members: Sequence[MemberRecord] = ()
        self.clock: Clock = REAL_CLOCK
        self.observers: tuple[Observer, ...] = ()
        self.referee: Referee | None = None
        # If devices set this before their first call, they may leave messages and operations
        # behind. What is said of those goes here, each atomically.
        self.leftovers: list[str] | None = None
        self._gates: defaultdict[int, Gate] = defaultdict(Gate)  # each device adds its own
        # Guards the fields below; `stopped` and `returned` are also read without it. The matcher's
        # and the clock's locks may be taken under it, and never the other way round.
        self._lock = threading.Lock()
        self.stopped = False
        self.returned: set[int] = set()
        self._unfinished = 0
        self._parked: dict[int, Wait] = {}  # by rank; whoever removes one owes it the wake-up
        self._blocked: dict[int, Wait] = {}  # those that only a sibling can end, the latest last
        self._hoping: dict[int, dict[int, None]] = {}  # for a rank, all who have hoped for it
        self._expected: dict[int, set[int]] = {}  # by rank, the messages on their way, if any

    # What a device does with its own operations

    def wait(
        self,
        call: CallRecord,
        operations: Collection[Operation[Any]],
        seconds: float = math.inf,
        clock: Clock | None = None,
    ) -> Operation[Any] | None:
        """Return one of `operations` that is done, or `None` after `seconds`.

        Meanwhile the device does whatever work they have. A stop raises `Cancelled`.
        """
        wait = Wait(call, operations, clock or self.clock, self._gates[call.rank])
        while True:
            operation = self._enter(wait)
            if operation is None:
                if not wait.clock.park(wait, seconds) and self._leave(wait):
                    return None
                if wait.error is not None:
                    raise wait.error()
                operation = wait.cause
            if operation is not None and (operation.done or self.poll(operation)):
                return operation

    def poll(self, operation: Operation[Any]) -> bool:
        """Do the operation's work, if it has any, and return whether it is done."""
        work = operation.work
        if work is not None:  # only then, or clearing it could wipe out work that has just come
            operation.work = None
            work()
        return operation.done

    def would_end(self, operation: Operation[Any]) -> bool:
        """Whether a wait for it would end at once: it is done, or hopeless after some returns."""
        if self.poll(operation):
            return True
        if operation.can_cancel:  # a receive whose senders have all returned is no mistake yet
            return False
        with self._lock:
            return operation.is_hopeless(self.returned)

    # What anybody may do with them

    def complete(self, operations: Sequence[Operation[Any]]) -> None:
        """Make operations done, all at once, and wake those who wait for them."""
        for observer in self.observers:
            observer.on_complete(operations)
        with self._lock:
            for operation in operations:
                operation.done, operation.work = True, None
                wait = self._parked.get(operation.call.rank)
                if wait is not None and operation in wait.operations:
                    self._wake(wait, operation)

    def hand_out(
        self, operations: Sequence[Operation[Any]], work: Callable[[], None], most: int
    ) -> None:
        """Offer `work` to the operations' devices, and wake up to `most` that wait for them."""
        with self._lock:
            for operation in operations:
                operation.work = None if operation.done else work
                wait = self._parked.get(operation.call.rank)
                if most and wait is not None and operation in wait.operations:
                    most -= 1
                    self._wake(wait, operation)

    def set_under_way(self, operations: Sequence[Operation[Any]]) -> None:
        """Note that operations have matched, and that time alone will complete them."""
        with self._lock:
            for operation in operations:
                operation.under_way = True
                wait = self._blocked.get(operation.call.rank)
                if wait is not None and operation in wait.operations:
                    del self._blocked[operation.call.rank]

    def expect(self, rank: int, number: int) -> None:
        """Note that a message is on its way to a device, and may end a wait that it is in."""
        with self._lock:
            self._expected.setdefault(rank, set()).add(number)
            self._blocked.pop(rank, None)

    def stop_expecting(self, rank: int, number: int) -> None:
        """It has come. If the device still waits, that may now be in vain."""
        with self._lock:
            if number not in self._expected.get(rank, ()):
                return
            self._expected[rank].remove(number)
            if self._expected[rank]:
                return
            del self._expected[rank]
            wait = self._parked.get(rank)
            if wait is None or self.stopped or not wait.operations:
                return
            if not any(operation.under_way for operation in wait.operations):
                self._blocked[rank], wait.hopes = wait, None
                first = next(iter(wait.operations))
                if len(self._blocked) == self._unfinished or first.is_hopeless(self.returned):
                    self._end_hopeless_waits()

    def tolerates(self, leftover: str) -> bool:
        """Note what a device has left behind, and say whether the step may go on."""
        if self.leftovers is None:
            return False
        self.leftovers.append(leftover)
        return True

    def blocked(self) -> list[tuple[int, tuple[str, str]]]:
        """The rows of a table that say what each blocked device waits for."""
        with self._lock:
            return list(self._rows(self._blocked.values()).items())

    def _enter(self, wait: Wait) -> Operation[Any] | None:
        """Return an operation that is done or has work, or else note that the device will park."""
        with self._lock:
            rank = wait.call.rank
            can_end_alone = not wait.operations or rank in self._expected
            for operation in wait.operations:
                if operation.done or operation.work is not None:
                    return operation
                if operation.under_way:
                    can_end_alone = True
            if self.stopped and not any(each.is_in_use() for each in wait.operations):
                raise Cancelled
            self._parked[rank] = wait
            if not can_end_alone and not self.stopped:
                self._blocked[rank], wait.hopes = wait, None
                # Any one of them, such as the last, can show that there is hope.
                if len(self._blocked) == self._unfinished or operation.is_hopeless(self.returned):
                    self._end_hopeless_waits()
        return None

    def _leave(self, wait: Wait) -> bool:
        """End a wait whose time has run out. Return False if it has been woken just now."""
        with self._lock:
            wait.gate.wait(0)  # or that wake-up would end its next wait
            self._blocked.pop(wait.call.rank, None)
            return self._parked.pop(wait.call.rank, None) is not None

    # The rest runs under the lock.

    def _wake(self, wait: Wait, cause: Operation[Any] | None) -> None:
        # The wake-up comes first: if Ctrl-C cuts this short on the host, a repeat still finds it.
        # The device may then be woken twice, which only makes it look at its operations again.
        rank, wait.cause = wait.call.rank, cause
        wait.clock.wake(wait)
        self._blocked.pop(rank, None)
        del self._parked[rank]

    def _halt(self) -> None:
        self.stopped = True
        for wait in list(self._parked.values()):
            self._wake(wait, None)
        self.clock.stop()

    def _is_missed(self, rank: int) -> bool:
        """Whether the return of `rank` leaves some wait hopeless.

        Asking all at each return would take quadratic time. So it asks those that hoped for this
        rank, and those that have blocked since the last return, and notes whom they hope for now.
        """
        blocked, returned = self._blocked, self.returned
        waits = [*itertools.takewhile(lambda wait: wait.hopes is None, reversed(blocked.values()))]
        for hoping in self._hoping.pop(rank, {}):
            if hoping in blocked and rank in (blocked[hoping].hopes or ()):
                waits.append(blocked[hoping])
        asked = set()
        for wait in waits:
            wait.hopes = ()
            match = tuple(operation.match or operation for operation in wait.operations)
            if len(match) == 1 and match in asked:  # they will all wake together
                continue
            asked.add(match)
            hopeful = next((op for op in wait.operations if not op.is_hopeless(returned)), None)
            if hopeful is None:
                return True
            wait.hopes = hopeful.hopes(returned)
            for other in wait.hopes:
                self._hoping.setdefault(other, {})[wait.call.rank] = None
        return False

    def _end_hopeless_waits(self) -> None:
        stuck = list(self._blocked.values())
        if len(stuck) < self._unfinished:
            stuck = [w for w in stuck if all(op.is_hopeless(self.returned) for op in w.operations)]
        if stuck:
            self._fail(stuck, self._explain(stuck))

    def _fail(self, stuck: list[Wait], error: Callable[[], BaseException]) -> None:
        # Each raises it from its own call, so that the traceback shows the user's line.
        for wait in stuck:
            wait.error = error
            for operation in wait.operations:
                operation.error, operation.done = error, True
            self._wake(wait, None)
        self._halt()

    def _explain(self, stuck: list[Wait]) -> Callable[[], BaseException]:
        waits = sorted(stuck, key=lambda wait: wait.call.rank)
        operations = _distinct(operation for wait in waits for operation in wait.operations)
        # The cause may lie in a collective that was started earlier, and that nobody waits for.
        earlier = _distinct(each for wait in waits for each in self._started_by(wait.call.rank))
        for operation in *earlier, *operations:
            if operation.error is not None:
                return operation.error
            if text := operation.mismatch():
                return partial(MismatchError, text)
        parties = {operation.party(): operation for operation in operations}.values()
        awaited = {rank for operation in parties for rank in operation.awaited()}
        text = diagnosis.explain_deadlock(
            self.topology,
            self._rows(waits),
            [self.members[rank] for rank in awaited & self.returned],
            next(filter(None, (operation.remedy() for operation in operations)), None),
            waits[0].call.advice,
        )
        return partial(DeadlockError, text)

    def _rows(self, waits: Iterable[Wait]) -> dict[int, tuple[str, str]]:
        rows, listings = {}, {}
        for wait in waits:
            key = tuple(operation.party() for operation in wait.operations)
            if key not in listings:
                awaited = {rank for operation in wait.operations for rank in operation.awaited()}
                which = "any other of " if wait.call.rank in awaited else ""
                listings[key] = which + self.topology.listing(sorted(awaited))
            calls = [operation.call for operation in wait.operations]
            rows[wait.call.rank] = diagnosis.waiting_row(wait.call, calls, listings[key])
        return rows

    def _started_by(self, rank: int) -> Iterable[Operation[Any]]:
        """The operations that a blocked device has yet to wait for."""
        return ()


def _distinct(operations: Iterable[Operation[Any]]) -> Collection[Operation[Any]]:
    """One for each match, since asking all members of a large collective would take too long."""
    return {operation.match or operation: operation for operation in operations}.values()
