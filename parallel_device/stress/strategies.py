"""Ways to choose the next device. Each uses only `Random.random`, which Python keeps stable."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from parallel_device.stress.trial import Moment, Script, Seeded


class Strategy(ABC):
    """Makes the choices of one run."""

    @abstractmethod
    def choose(self, ready: Sequence[int], moment: Moment, plain: int) -> int:
        """Pick one of several ranks, given in order. `plain` is the plain schedule's choice."""


class Scripted(Strategy):
    """The plain schedule, but for some moments."""

    def __init__(self, script: Script) -> None:
        self._script = dict(script)

    def choose(self, ready: Sequence[int], moment: Moment, plain: int) -> int:
        wanted = self._script.get(moment, plain)
        return wanted if wanted in ready else plain


class RandomWalk(Strategy):
    """Any device, though one that can go on does so with the probability `stay`."""

    def __init__(self, seed: int, length: int, stay: float) -> None:
        self._random = random.Random(seed).random
        self._stay = stay

    def choose(self, ready: Sequence[int], moment: Moment, plain: int) -> int:
        if moment.rank in ready and self._random() < self._stay:
            return moment.rank
        return ready[int(self._random() * len(ready))]


class Priorities(Strategy):
    """PCT: the device of highest random priority, which drops to the lowest at a few random times.

    A bug that needs `depth` things to happen in order is found with a chance that falls only
    polynomially with the length of the run (Burckhardt et al., ASPLOS 2010).
    """

    def __init__(self, seed: int, length: int, depth: int) -> None:
        self._random = random.Random(seed).random
        self._drops = {1 + int(self._random() * length) for _ in range(depth - 1)}
        self._priorities: dict[int, float] = {}
        self._choices = 0

    def choose(self, ready: Sequence[int], moment: Moment, plain: int) -> int:
        self._choices += 1
        priorities = self._priorities
        for rank in ready:
            if rank not in priorities:
                priorities[rank] = self._random()
        if self._choices in self._drops:
            priorities[max(ready, key=priorities.__getitem__)] = -self._choices
        return max(ready, key=priorities.__getitem__)


# Tokens refer to these by position, so a released one never moves or changes.
STRATEGIES: tuple[Callable[[int, int], Strategy], ...] = (
    partial(RandomWalk, stay=0.0),
    partial(Priorities, depth=2),
    partial(RandomWalk, stay=0.7),
    partial(Priorities, depth=3),
    partial(Priorities, depth=1),
    partial(RandomWalk, stay=0.0),
    partial(Priorities, depth=4),
)


def strategy_for(schedule: Script | Seeded) -> Strategy:
    """A fresh strategy that follows `schedule`."""
    if isinstance(schedule, Seeded):
        return STRATEGIES[schedule.strategy](schedule.seed, schedule.length)
    return Scripted(schedule)
