"""Transfers in virtual time. Those that use a link at the same time share its bandwidth."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from parallel_device.simulation.links import Phase

_Shares: TypeAlias = tuple[tuple[int, float], ...]
"""Links, each with the share of it that a transfer takes at full speed."""


@dataclass(slots=True, eq=False)
class _Transfer:
    phases: list[Phase]  # those to come, last first
    on_end: Callable[[float], None]
    event: int = -1  # the number of its one valid entry in the queue


@dataclass(slots=True, eq=False)
class _Flow:
    """The transfers that load the same links alike. They slow down together, however many."""

    shares: _Shares
    since: float
    progress: float = 0.0  # seconds at full speed that it has made good, as of `since`
    slowdown: float = 1.0
    ends: list[tuple[float, int, _Transfer]] = field(default_factory=list)  # a heap, by progress
    event: int = -1

    def catch_up(self, now: float) -> None:
        self.progress += (now - self.since) / self.slowdown
        self.since = now


class Network:
    """A queue of events. Each phase of a transfer is its latency, and then a flow over its links.

    A flow slows down by the total demand on the most oversubscribed of its links.
    """

    def __init__(self) -> None:
        self._now = 0.0
        self._queue: list[tuple[float, int, _Transfer | _Flow]] = []
        self._numbers = itertools.count()  # ties never depend on identity
        self._flows: dict[_Shares, _Flow] = {}
        self._users: dict[int, dict[_Flow, float]] = {}  # by link, with each one's demand
        self._changed: dict[int, None] = {}  # links whose users have changed at `_now`

    def start(self, plan: Sequence[Phase], time: float, on_end: Callable[[float], None]) -> None:
        """Begin a transfer at `time`. `advance` calls `on_end` with the time at which it ends."""
        transfer = _Transfer(list(reversed(plan)), on_end)
        self._schedule(transfer, max(time, self._now) + plan[0].latency)

    def next_time(self) -> float:
        """When the next event is due, or infinity."""
        # Speeds are worked out once for all the changes of one instant.
        if self._changed and self._first() > self._now:
            self._share_out()
        return self._first()

    def advance(self) -> None:
        """Make the event of `next_time` happen."""
        self._now, _, due = heapq.heappop(self._queue)
        if isinstance(due, _Flow):
            self._leave(due)
        elif (phase := due.phases.pop()).shares:  # the latency is over
            self._enter(due, phase)
        else:
            self._end_phase(due)

    def _enter(self, transfer: _Transfer, phase: Phase) -> None:
        shares = tuple(phase.shares.items())
        flow = self._flows.setdefault(shares, _Flow(shares, self._now))
        flow.catch_up(self._now)
        heapq.heappush(flow.ends, (flow.progress + phase.seconds, next(self._numbers), transfer))
        self._note_demand(flow)

    def _leave(self, flow: _Flow) -> None:
        flow.progress, flow.since, ended = flow.ends[0][0], self._now, []
        while flow.ends and flow.ends[0][0] == flow.progress:
            ended.append(heapq.heappop(flow.ends)[2])
        self._note_demand(flow)
        for transfer in ended:
            self._end_phase(transfer)

    def _end_phase(self, transfer: _Transfer) -> None:
        if transfer.phases:
            self._schedule(transfer, self._now + transfer.phases[-1].latency)
        else:
            transfer.on_end(self._now)

    def _note_demand(self, flow: _Flow) -> None:
        if not flow.ends:
            del self._flows[flow.shares]
        for link, share in flow.shares:
            users = self._users.setdefault(link, {})
            if flow.ends:
                users[flow] = share * len(flow.ends)
            else:
                del users[flow]
            if users:
                self._changed[link] = None

    def _first(self) -> float:
        queue = self._queue
        while queue and queue[0][1] != queue[0][2].event:
            heapq.heappop(queue)
        return queue[0][0] if queue else math.inf

    def _schedule(self, due: _Transfer | _Flow, time: float) -> None:
        due.event = next(self._numbers)
        heapq.heappush(self._queue, (time, due.event, due))

    def _share_out(self) -> None:
        affected = dict.fromkeys(user for link in self._changed for user in self._users[link])
        self._changed.clear()
        links = {link for flow in affected for link, _ in flow.shares}
        demand = {link: math.fsum(self._users[link].values()) for link in links}
        for flow in affected:
            flow.catch_up(self._now)
            flow.slowdown = max(1.0, *[demand[link] for link, _ in flow.shares])
            left = max(0.0, flow.ends[0][0] - flow.progress)
            self._schedule(flow, self._now + left * flow.slowdown)
