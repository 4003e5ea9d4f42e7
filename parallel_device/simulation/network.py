"""Transfers in virtual time. Those that use a link at the same time share its bandwidth."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from parallel_device.simulation.links import Phase


@dataclass(slots=True, eq=False)
class _Transfer:
    phases: list[Phase]  # those to come, last first
    on_end: Callable[[float], None]
    event: int = -1  # the number of its one valid entry in the queue


@dataclass(slots=True, eq=False)
class _Flow:
    """The transfers that load the same links alike. They slow down together, however many."""

    shares: dict[int, float]  # by link, for one transfer at full speed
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
        self._flows: dict[tuple[tuple[int, float], ...], _Flow] = {}  # by their shares
        self._users: defaultdict[int, dict[_Flow, None]] = defaultdict(dict)  # by link
        self._changed: dict[int, float] = {}  # its keys are the links whose use changed at `_now`

    def start(self, plan: Sequence[Phase], time: float, on_end: Callable[[float], None]) -> None:
        """Begin a transfer at `time`. `advance` calls `on_end` with the time at which it ends."""
        transfer = _Transfer(list(reversed(plan)), on_end)
        self._schedule(transfer, max(time, self._now) + plan[0].latency)

    def next_time(self) -> float:
        """When the next event is due, or infinity."""
        # Speeds are worked out once for all the changes of one instant.
        if self._changed and self._first() > self._now:
            self._share_out()
        return self._first() if self._queue else math.inf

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
        key = tuple(phase.shares.items())
        flow = self._flows.get(key)
        if flow is None:
            flow = self._flows[key] = _Flow(phase.shares, self._now)
            for link in flow.shares:
                self._users[link][flow] = None
        flow.catch_up(self._now)
        heapq.heappush(flow.ends, (flow.progress + phase.seconds, next(self._numbers), transfer))
        self._changed.update(flow.shares)

    def _leave(self, flow: _Flow) -> None:
        flow.progress, flow.since, ended = flow.ends[0][0], self._now, []
        while flow.ends and flow.ends[0][0] == flow.progress:
            ended.append(heapq.heappop(flow.ends)[2])
        if not flow.ends:
            del self._flows[tuple(flow.shares.items())]
            for link in flow.shares:
                del self._users[link][flow]
        if self._flows:
            self._changed.update(flow.shares)
        for transfer in ended:
            self._end_phase(transfer)

    def _end_phase(self, transfer: _Transfer) -> None:
        if transfer.phases:
            self._schedule(transfer, self._now + transfer.phases[-1].latency)
        else:
            transfer.on_end(self._now)

    def _first(self) -> float:
        queue = self._queue
        while queue and queue[0][1] != queue[0][2].event:
            heapq.heappop(queue)
        return queue[0][0] if queue else math.inf

    def _schedule(self, due: _Transfer | _Flow, time: float) -> None:
        due.event = next(self._numbers)
        heapq.heappush(self._queue, (time, due.event, due))

    def _share_out(self) -> None:
        users = self._users
        affected = {flow: None for link in self._changed for flow in users[link]}
        self._changed.clear()
        shared = {link for flow in affected for link in flow.shares if len(users[link]) > 1}
        demand = {link: self._demand(link) for link in shared}
        for flow in affected:
            flow.catch_up(self._now)
            # Even by itself it slows down, because each of its transfers fills its busiest link.
            on_shared = map(demand.__getitem__, demand.keys() & flow.shares.keys())
            flow.slowdown = max([len(flow.ends), *on_shared])
            left = max(0.0, flow.ends[0][0] - flow.progress)
            self._schedule(flow, self._now + left * flow.slowdown)

    def _demand(self, link: int) -> float:
        return math.fsum(flow.shares[link] * len(flow.ends) for flow in self._users[link])
