"""The progress of transfers that share links.

Progress is in seconds at full speed. Whatever goes at one speed has one count of it, so a change
of speed takes the same work however many transfers it slows down.
"""

import heapq
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Flow(Generic[T]):
    """The transfers that use the same links. They always go at the same speed."""

    links: tuple[int, ...]
    bottleneck: int = -1  # by its link, since a reference would make a cycle
    lead: float = 0.0  # of its progress over that of its bottleneck
    ends: list[tuple[float, int, T]] = field(default_factory=list)  # a heap, by its progress
    entry: int = -1  # the number of its one valid entry among the ends of a bottleneck

    def take_first(self) -> list[T]:
        """Remove the transfers that end first."""
        end, ended = self.ends[0][0], []
        while self.ends and self.ends[0][0] == end:
            ended.append(heapq.heappop(self.ends)[2])
        return ended


@dataclass(slots=True, eq=False)
class Bottleneck(Generic[T]):
    """A link, with the flows for which no other is in more demand. It sets their speed."""

    link: int
    since: float
    progress: float = 0.0  # as of `since`
    slowdown: float = 1.0
    event: int = -1  # the number of its one valid entry in the network's queue
    _ends: list[tuple[float, int, Flow[T]]] = field(default_factory=list)  # a heap, by progress
    flows_on: dict[int, dict[Flow[T], None]] = field(default_factory=dict)  # by each link in use

    def catch_up(self, now: float) -> None:
        """Count the progress until `now`."""
        self.progress += (now - self.since) / self.slowdown
        self.since = now

    def expect(self, flow: Flow[T], number: int) -> None:
        """Note when the first of a flow's transfers ends. Of equal ends, low numbers go first."""
        flow.entry = number
        heapq.heappush(self._ends, (flow.ends[0][0] - flow.lead, number, flow))

    def next_time(self) -> float:
        """When the first transfer ends at this speed."""
        return self.since + max(0.0, self._first_end() - self.progress) * self.slowdown

    def reach_first_end(self, now: float) -> list[Flow[T]]:
        """Move on to `next_time`, which is `now`, and return the flows in which a transfer ends."""
        self.progress, self.since, due = self._first_end(), now, []
        while self._ends and self._ends[0][0] == self.progress:
            _, number, flow = heapq.heappop(self._ends)
            if number == flow.entry:
                due.append(flow)
        return due

    def _first_end(self) -> float:
        while self._ends[0][1] != self._ends[0][2].entry:
            heapq.heappop(self._ends)
        return self._ends[0][0]
