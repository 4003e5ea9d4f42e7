"""Numbered pieces of work that idle devices take, and that may be read or consumed in order."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from device_thread.errors import Cancelled
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Member

T = TypeVar("T")

_AHEAD = 4  # results that may wait for earlier ones, for each device


def leave_if_stopped(member: Member) -> None:
    """Call it after whatever may have taken long. The caller may even have its `out` back."""
    if member.step.stopped:
        raise Cancelled


class Feed:
    """Hands out the numbers below `count` within one step of the host's `call`.

    With `consume`, results are handed in, and it gets them in order, one at a time. A device that
    is far ahead of the slowest then waits, so that results do not pile up. No wait here is ever a
    deadlock, because the device with the oldest piece does not wait.

    Devices wait through their step and never for a lock, so that a stop wakes them, and so that a
    simulator may switch devices within the user's code.
    """

    def __init__(
        self, call: str, count: int, devices: int, consume: Callable[[Any], None] | None
    ) -> None:
        self._call = call
        self._count = count
        self._window = _AHEAD * devices if consume else count
        self._consume = consume
        self._lock = threading.Lock()  # guards the fields below
        self._next = devices  # each device begins with its own rank, so that all take part
        self._read = 0
        self._turns: dict[int, Operation[None]] = {}  # each is done when its piece is next to read
        self._consumed = 0
        self._ready: dict[int, Any] = {}
        self._ahead: list[Operation[None]] = []  # done when the next result has been consumed

    def indices(self, member: Member) -> Iterator[int]:
        """The numbers for this member to work on."""
        index = member.rank
        while index < self._count:
            yield index
            while True:
                with self._lock:
                    index = self._next
                    if index < self._consumed + self._window or index >= self._count:
                        self._next += 1
                        break
                    room = self._operation(member)
                    self._ahead.append(room)
                member.step.wait(room.call, (room,))

    def read_in_turn(self, member: Member, index: int, read: Callable[[], T]) -> T:
        """`read()`, once the reads for all lower numbers have returned."""
        turn = None
        with self._lock:
            if index != self._read:
                turn = self._turns[index] = self._operation(member)
        if turn is not None:
            member.step.wait(turn.call, (turn,))
        piece = read()  # an error keeps the turn, and its stop wakes those who wait
        with self._lock:
            self._read += 1
            turn = self._turns.pop(self._read, None)
        if turn is not None:
            member.step.complete([turn])
        return piece

    def hand_in(self, member: Member, index: int, result: Any) -> None:
        """Leave a result, and consume those that are next in order."""
        assert self._consume is not None
        with self._lock:
            # `_consumed` moves on only after `consume` returns, so one device consumes at a time.
            if index != self._consumed:
                self._ready[index] = result
                return
        is_next = True
        while is_next:
            leave_if_stopped(member)
            self._consume(result)
            del result  # it may be the user's object, which must not end under the lock
            with self._lock:
                self._consumed += 1
                ahead, self._ahead = self._ahead, []
                is_next = self._consumed in self._ready
                result = self._ready.pop(self._consumed, None)
            if ahead:
                member.step.complete(ahead[::-1])  # replay tokens count on this order

    def _operation(self, member: Member) -> Operation[None]:
        return Operation(CallRecord(member.rank, self._call, member.step.origin))
