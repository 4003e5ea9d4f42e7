"""Ways to make a run's choices. Each uses only `Random.random`, which Python keeps stable."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeAlias

from parallel_device.runtime.failures.records import CallRecord
from parallel_device.stress.delivery.questions import Question
from parallel_device.stress.trial import MISS, Answers, Moment, Script, Seeded, Trial

Choice: TypeAlias = tuple[Question, int]

_QUESTIONS, _OPTIONS = 4, 8  # a random answer is among the oldest so many, which bounds its cost
_AGEING = 0.01  # what a message gains in priority each time that it is passed over


class Situation(NamedTuple):
    """How a run stands when an answer is wanted."""

    at_rest: bool  # no device can run
    calls: int  # a checksum of the run's communication so far


class Strategy(ABC):
    """Makes the choices of one run."""

    @abstractmethod
    def choose(self, ready: Sequence[int], moment: Moment, plain: int) -> int:
        """Pick one of several ranks, given in order. `plain` is the plain schedule's choice."""

    @abstractmethod
    def answer(self, questions: Iterable[Question], now: Situation) -> Choice | None:
        """Pick a question, of which the oldest comes first, and one of its options.

        While devices are at rest, `None` must mean that no question has an option.
        """


class Scripted(Strategy):
    """The plain schedule, but for some moments and some answers."""

    def __init__(self, script: Script, answers: Answers) -> None:
        self._script = dict(script)
        self._answers = dict(answers)

    def choose(self, ready: Sequence[int], moment: Moment, plain: int) -> int:
        wanted = self._script.get(moment, plain)
        return wanted if wanted in ready else plain

    def answer(self, questions: Iterable[Question], now: Situation) -> Choice | None:
        fallback = None
        for question in questions:
            wanted = self._answers.get(question.asked)
            for option in question.options():
                if wanted in (None, option):
                    return question, option
                fallback = fallback or (question, option)
        return fallback


class Drawn(Strategy):
    """Messages have random priorities, so that a few are very late. In some runs, links have."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random
        self._by_link = seed % 2
        self._urgency: dict[Hashable, float] = {}
        self._offers: Counter[CallRecord] = Counter()

    def answer(self, questions: Iterable[Question], now: Situation) -> Choice | None:
        offers = ([(each, o) for o in each.options(_OPTIONS)] for each in questions)
        choices = [choice for offer in islice(filter(None, offers), _QUESTIONS) for choice in offer]
        return max(choices, key=self._priority, default=None)

    def _priority(self, choice: Choice) -> float:
        question, option = choice
        if option == MISS:
            return self._random()
        subject = question.subject(option)
        key = (subject.rank, question.call.rank) if self._by_link else subject
        if key not in self._urgency:
            self._urgency[key] = self._random()
        self._offers[subject] += 1
        return self._urgency[key] + _AGEING * self._offers[subject]


class RandomWalk(Drawn):
    """Any device, though one that can go on does so with the probability `stay`."""

    def __init__(self, seed: int, length: int, stay: float) -> None:
        super().__init__(seed)
        self._stay = stay

    def choose(self, ready: Sequence[int], moment: Moment, plain: int) -> int:
        if moment.rank in ready and self._random() < self._stay:
            return moment.rank
        return ready[int(self._random() * len(ready))]


class Priorities(Drawn):
    """PCT: the device of highest random priority, which drops to the lowest at a few random times.

    A bug that needs `depth` things to happen in order is found with a chance that falls only
    polynomially with the length of the run (Burckhardt et al., ASPLOS 2010).
    """

    def __init__(self, seed: int, length: int, depth: int) -> None:
        super().__init__(seed)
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


def strategy_for(trial: Trial) -> Strategy:
    """A fresh strategy that follows a trial's schedule."""
    schedule = trial.schedule
    if isinstance(schedule, Seeded):
        return STRATEGIES[schedule.strategy](schedule.seed, schedule.length)
    return Scripted(schedule, trial.answers)
