"""Numbered pieces of work that idle devices take, and whose results may be needed in order."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Member

_AHEAD = 4  # results that may wait for earlier ones, for each device


class Feed:
    """Hands out the numbers below `count` within one step.

    With `consume`, results are handed in, and it gets them in order, one at a time. A device that
    is far ahead of the slowest then waits, so that results do not pile up. That is never a
    deadlock, because the device with the oldest piece does not wait.
    """

    def __init__(self, count: int, devices: int, consume: Callable[[Any], None] | None) -> None:
        self._count = count
        self._window = _AHEAD * devices if consume else count
        self._consume = consume
        self._lock = threading.Lock()  # guards the fields below
        self._next = devices  # each device begins with its own rank, so that all take part
        self._consumed = 0
        self._ready: dict[int, Any] = {}
        self._ahead: list[Operation[None]] = []  # done when the next result has been consumed

    def indices(self, member: Member, call: str) -> Iterator[int]:
        """The numbers for this member to work on, in the host's `call`."""
        index = member.rank
        while index < self._count:
            yield index
            while True:
                with self._lock:
                    index = self._next
                    if index < self._consumed + self._window or index >= self._count:
                        self._next += 1
                        break
                    room = Operation[None](CallRecord(member.rank, call, member.step.origin))
                    self._ahead.append(room)
                member.step.wait(room.call, (room,))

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
            self._consume(result)
            with self._lock:
                self._consumed += 1
                ahead, self._ahead = self._ahead, []
                is_next = self._consumed in self._ready
                result = self._ready.pop(self._consumed, None)
            if ahead:
                member.step.complete(ahead[::-1])  # replay tokens count on this order
