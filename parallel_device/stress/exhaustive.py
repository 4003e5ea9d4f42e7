"""The search that gives every question every answer that it can have, depth first.

Devices run until none can, and then the oldest question forks the search: one way for each of its
options. The order in which questions are answered changes nothing, so no other order is tried.

A sender may be able to send only once another question has its answer. So a fork has one more way,
in which its question is put off until it has an option that it lacks now. That way is taken only if
a run has shown such a rival. If the rival then fails to come, the run merely repeats an outcome.
"""

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from parallel_device.stress.delivery.questions import Question
from parallel_device.stress.strategies import Choice, Scripted, Situation
from parallel_device.stress.trial import Asked

MAX_DEPARTURES = 100
"""How many answers of one run may be other than the plain ones. Some loops offer no end of them."""

_PARTS_A_JOB = 8


class _Rival(enum.IntEnum):
    """Which jobs have seen a rival to a fork's options."""

    NOBODY = 0
    THIS_JOB = 1
    ALL_JOBS = 2


@dataclass
class _Fork:
    """A question that the current run comes to."""

    asked: Asked
    options: list[int]
    calls: int  # a checksum of those that led to it
    can_wait: bool  # something else can happen first
    is_shared: bool  # all jobs come here, and divide what lies beyond the last such fork
    parts: int  # into how many the forks up to this one divide the search
    taken: int = 0  # the way, of which the one past the options is to put it off
    rival: _Rival = _Rival.NOBODY
    is_idle: bool = False  # its other ways are not worth taking

    @property
    def ways(self) -> int:
        return self.taken + 1 if self.is_idle else len(self.options) + bool(self.rival)


class Search:
    """The way from the first fork to the current run's last, which is all that it has to keep.

    With `share=(i, n)` it covers the i-th of n parts. Each job makes the first run of all parts,
    to learn where the next one begins.
    """

    def __init__(self, share: tuple[int, int]) -> None:
        self.forks: list[_Fork] = []
        self.is_over = False
        self.is_cut_short = False  # it has left out ways for `MAX_DEPARTURES`
        self._job, self._jobs = share
        self._begins_part = True  # the current run, which all jobs therefore make

    def add_fork(self, question: Question, options: list[int], calls: int, can_wait: bool) -> None:
        """The current run has come further than those before it."""
        parts = self.forks[-1].parts if self.forks else 1
        is_shared = self._jobs > 1 and self._begins_part and parts < _PARTS_A_JOB * self._jobs
        parts *= len(options) if is_shared and not question.is_repeat else 1
        self.forks.append(_Fork(question.asked, options, calls, can_wait, is_shared, parts))

    def advance(self, questions: list[Question]) -> bool:
        """Learn from a run's question at each fork, and move on. Say if the run was this job's."""
        for fork, question in zip(self.forks, questions, strict=True):
            if question.is_watched and question.has_rival:
                seen_by = _Rival.ALL_JOBS if self._begins_part else _Rival.THIS_JOB
                fork.rival = max(fork.rival, seen_by)
            if question.is_idle and (self._begins_part or not fork.is_shared):
                fork.is_idle = True
        shared = [fork for fork in self.forks if fork.is_shared]
        owner = sum(fork.taken for fork in shared) % self._jobs
        is_mine = not self._begins_part or owner == self._job
        if not is_mine:
            self.forks = shared
        self._back_up()
        return is_mine

    def share_done(self) -> float:
        """A guess, for which all ways from a fork are equally long."""
        done, part = 0.0, 1.0
        for fork in self.forks:
            part /= fork.ways
            done += part * fork.taken
        return done

    def ways_left(self) -> int:
        """How many more runs it takes at the least."""
        return 1 + sum(fork.ways - fork.taken - 1 for fork in self.forks)

    def _back_up(self) -> None:
        departures = sum(fork.taken > 0 for fork in self.forks)
        while self.forks:
            fork = self.forks[-1]
            departures -= fork.taken > 0
            if fork.taken + 1 < fork.ways:
                if departures < MAX_DEPARTURES:
                    fork.taken += 1
                    if fork.taken == len(fork.options) and fork.rival is _Rival.THIS_JOB:
                        fork.is_shared = False  # the other jobs may not come this way
                    self._begins_part = fork.is_shared
                    return
                self.is_cut_short = True
            self.forks.pop()
        self.is_over = True


class Exhaustive(Scripted):
    """The strategy of a search's current run.

    Whoever has the turn writes to it and to the search. The exploring thread has both between runs.
    """

    def __init__(self, search: Search) -> None:
        super().__init__((), ())
        self.questions: list[Question] = []  # one for each fork that it has passed
        self.departures: dict[Asked, int] = {}  # the answers that make `Scripted` do the same
        self.has_strayed = False  # the program has not come the way that it came before
        self.is_redundant = False  # a question was put off for a rival that did not come
        self.was_hurried = False  # or that might have, had devices been left to run on
        self._search = search
        self._tried: defaultdict[Asked, set[int]] = defaultdict(set)  # of those that were put off

    def answer(self, questions: Iterable[Question], now: Situation) -> Choice | None:
        if self.is_redundant or self.has_strayed:
            return super().answer(questions, now)
        put_off: list[Question] = []
        fresh = self._with_new_options(questions, put_off)
        current = next(fresh, None)
        if current is None and put_off:
            self.is_redundant, self.was_hurried = True, not now.at_rest
            return super().answer(put_off, now)
        while current is not None:
            (question, options), current = current, next(fresh, None)
            can_wait = current is not None or not now.at_rest
            fork = self._pass_fork(question, options, now.calls, can_wait)
            if fork is None:
                return question, options[0]
            if fork.taken < len(options):
                question.is_watched = fork.can_wait
                if fork.taken or question.asked in self._tried:
                    self.departures[question.asked] = options[fork.taken]
                return question, options[fork.taken]
            self._tried[question.asked].update(options)
        return None

    def _with_new_options(
        self, questions: Iterable[Question], put_off: list[Question]
    ) -> Iterator[tuple[Question, list[int]]]:
        for question in questions:
            options, tried = list(question.options()), self._tried.get(question.asked, ())
            if new := [option for option in options if option not in tried]:
                yield question, new
            elif options:
                put_off.append(question)

    def _pass_fork(
        self, question: Question, options: list[int], calls: int, can_wait: bool
    ) -> _Fork | None:
        depth = len(self.questions)
        if depth == len(self._search.forks):
            self._search.add_fork(question, options, calls, can_wait)
        fork = self._search.forks[depth]
        before = fork.asked, fork.options, fork.calls, fork.can_wait
        if before != (question.asked, options, calls, can_wait):
            self.has_strayed = True
            return None
        self.questions.append(question)
        return fork
