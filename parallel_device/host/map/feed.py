"""Numbered pieces of work that idle devices take, and whose results may be needed in order."""

from collections.abc import Callable, Collection, Iterator, Set
from typing import Any

from parallel_device.runtime.member import Member
from parallel_device.runtime.step import Wait

_AHEAD = 4  # results that may wait for their turn, for each device


class Feed(Wait):
    """Hands out the numbers below `count` within one step. The step's lock guards the fields.

    With `consume`, results are handed in, and it gets them in order, one at a time. A device that
    is far ahead of the slowest then waits, so that results do not pile up.
    """

    def __init__(self, count: int, devices: int, consume: Callable[[Any], None] | None) -> None:
        self._count = count
        self._window = _AHEAD * devices if consume else count
        self._consume = consume
        self._next = devices  # each device begins with its own rank, so that all take part
        self._consumed = 0
        self._ready: dict[int, Any] = {}
        self._ahead: list[Member] = []

    def indices(self, member: Member) -> Iterator[int]:
        """The numbers for this member to work on."""
        step = member.step
        index = member.rank
        while index < self._count:
            yield index
            while True:
                with step.lock:
                    index = self._next
                    if index < self._consumed + self._window or index >= self._count:
                        self._next += 1
                        break
                    step.block(member, self)
                    self._ahead.append(member)
                member.park()

    def hand_in(self, member: Member, index: int, result: Any) -> None:
        """Leave a result, and consume those whose turn has come."""
        assert self._consume is not None
        step = member.step
        with step.lock:
            # `_consumed` moves on only after `consume` returns, so one device consumes at a time.
            if index != self._consumed:
                self._ready[index] = result
                return
        while True:
            self._consume(result)
            with step.lock:
                self._consumed += 1
                while self._ahead:
                    step.release(self._ahead.pop().rank)
                if self._consumed not in self._ready:
                    return
                result = self._ready.pop(self._consumed)

    def awaited(self) -> Collection[int]:
        return ()

    def is_hopeless(self, returned: Set[int]) -> bool:
        return False  # the device with the oldest piece never waits here
