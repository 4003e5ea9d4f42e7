"""Who runs next. All choice in a simulation goes through here."""

import heapq
import math
import random
from abc import ABC, abstractmethod


class Scheduler(ABC):
    """Holds the devices that can run. It is empty between steps, and is called under a lock."""

    @abstractmethod
    def add(self, rank: int, time: float) -> None:
        """The device can run from the virtual `time` on. This replaces an earlier `add` of it."""

    @abstractmethod
    def next_time(self) -> float:
        """When `pick` can give a device, or infinity if there is none."""

    @abstractmethod
    def pick(self) -> int:
        """Remove and return the device that runs next. `next_time` has just been asked."""

    def likely_next(self) -> int | None:
        """A guess at the next `pick`, if it has one. It must change nothing."""
        return None

    def defer(self, rank: int) -> None:  # noqa: B027 (chance alone may be fair enough)
        """The running device is polling in vain, so the next `pick` had better give another."""


class Chronological(Scheduler):
    """The earliest device runs. A seeded generator breaks ties."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random
        self._queue: list[tuple[float, float, int]] = []
        self._entries: dict[int, tuple[float, float, int]] = {}  # each rank's one valid entry

    def add(self, rank: int, time: float) -> None:
        entry = self._entries[rank] = time, self._random(), rank
        heapq.heappush(self._queue, entry)

    def next_time(self) -> float:
        queue = self._queue
        while queue and self._entries.get(queue[0][2]) is not queue[0]:
            heapq.heappop(queue)
        return queue[0][0] if queue else math.inf

    def pick(self) -> int:
        rank = heapq.heappop(self._queue)[2]
        del self._entries[rank]
        return rank

    def likely_next(self) -> int | None:
        return self._queue[0][2] if self._queue else None
