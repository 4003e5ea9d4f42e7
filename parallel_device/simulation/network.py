"""Transfers in virtual time. Those that use a link at the same time share its bandwidth."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from parallel_device.simulation.links import Phase


@dataclass(slots=True, eq=False)
class _Transfer:
    phases: list[Phase]  # those to come, last first
    on_end: Callable[[float], None]
    shares: dict[int, float] = field(default_factory=dict)  # of the links that it is using now
    left: float = 0.0  # seconds of this phase, at full speed, as of `since`
    since: float = 0.0
    slowdown: float = 1.0
    event: int = -1  # the number of its one valid entry in the queue


class Network:
    """A queue of events. Each phase of a transfer is its latency, and then a flow over its links.

    A flow slows down by the total demand on the most oversubscribed of its links.
    """

    def __init__(self) -> None:
        self._now = 0.0
        self._queue: list[tuple[float, int, _Transfer]] = []
        self._numbers = itertools.count()  # ties never depend on identity
        self._users: dict[int, dict[_Transfer, float]] = {}  # by link, with each one's share
        self._changed: dict[int, None] = {}  # links whose users have changed at `_now`

    def start(self, plan: Sequence[Phase], time: float, on_end: Callable[[float], None]) -> None:
        """Begin a transfer at `time`. `advance` calls `on_end` with the time at which it ends."""
        transfer = _Transfer(list(reversed(plan)), on_end)
        self._schedule(transfer, max(time, self._now) + (plan[0].latency if plan else 0))

    def next_time(self) -> float:
        """When the next event is due, or infinity."""
        # Speeds are worked out once for all the changes of one instant.
        if self._changed and self._first() > self._now:
            self._share_out()
        return self._first()

    def advance(self) -> None:
        """Make the event of `next_time` happen."""
        self._now, _, transfer = heapq.heappop(self._queue)
        if not transfer.shares and transfer.phases:  # the latency is over
            phase = transfer.phases.pop()
            if phase.shares:
                transfer.shares, transfer.left, transfer.since = (
                    phase.shares,
                    phase.seconds,
                    self._now,
                )
                for link, share in phase.shares.items():
                    self._users.setdefault(link, {})[transfer] = share
                    self._changed[link] = None
                return
        for link in transfer.shares:
            del self._users[link][transfer]
            if self._users[link]:
                self._changed[link] = None
        transfer.shares = {}
        if transfer.phases:
            self._schedule(transfer, self._now + transfer.phases[-1].latency)
        else:
            transfer.on_end(self._now)

    def _first(self) -> float:
        queue = self._queue
        while queue and queue[0][1] != queue[0][2].event:
            heapq.heappop(queue)
        return queue[0][0] if queue else math.inf

    def _schedule(self, transfer: _Transfer, time: float) -> None:
        transfer.event = next(self._numbers)
        heapq.heappush(self._queue, (time, transfer.event, transfer))

    def _share_out(self) -> None:
        affected = dict.fromkeys(user for link in self._changed for user in self._users[link])
        self._changed.clear()
        links = {link for transfer in affected for link in transfer.shares}
        demand = {link: math.fsum(self._users[link].values()) for link in links}
        for transfer in affected:
            done = (self._now - transfer.since) / transfer.slowdown
            transfer.left, transfer.since = max(0.0, transfer.left - done), self._now
            transfer.slowdown = max(1.0, *map(demand.__getitem__, transfer.shares))
            self._schedule(transfer, self._now + transfer.left * transfer.slowdown)
