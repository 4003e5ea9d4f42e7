"""Which runs a search makes on one layout of devices."""

import itertools
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

from device_thread.errors import MismatchError
from parallel_device.runtime.failures.stacks import Site
from parallel_device.stress import caveats
from parallel_device.stress.checking import Checker
from parallel_device.stress.delivery.knowledge import MAX_MISSES
from parallel_device.stress.exhaustive import Exhaustive, Search
from parallel_device.stress.report import Failure, counted
from parallel_device.stress.running import Run
from parallel_device.stress.settings import Settings
from parallel_device.stress.strategies import STRATEGIES
from parallel_device.stress.trial import Seeded, Trial

Judged: TypeAlias = tuple[Run, Failure | None, bool]
"""A run, what is wrong with it, and whether it counts: other jobs may make the same one."""

_OTHER_MISSES = 1, 2, 1000
_TRUSTED_SHARE = 0.9  # an endless search seems to be nearly through all the time


class Round:
    """The plain run, and then in turn those with faults and a sample of schedules.

    With `share=(i, n)` it makes only the i-th of n parts of them.
    """

    def __init__(
        self, checker: Checker, settings: Settings, plain: Trial, share: tuple[int, int]
    ) -> None:
        self.needs_buffers = False  # once set, a sample of both kinds of sends keeps to buffered
        self._checker = checker
        self._settings = settings
        self._plain = plain
        self._job, self._jobs = self._share = share

    def __iter__(self) -> Iterator[Judged]:
        # Every job repeats the plain run, to learn whether results can be compared.
        yield *self._checker.check(self._plain), self._job == 0
        yield from _in_turn(self._with_faults(), self._sample())

    def trials(self) -> Iterator[Trial]:
        """The plain trial, each with one fault, and the other schedules."""
        yield self._plain
        yield from self._first_faults()
        yield from self.schedules()

    def schedules(self) -> Iterator[Trial]:
        """The trials that are drawn at random."""
        plain, settings = self._plain, self._settings
        seen = self._checker.plain_run(plain).seen
        draw = random.Random(f"{settings.seed} {plain.devices}").random
        length = max(1, seen.controller.choices)
        for number in range(1, settings.runs):
            drawn = Seeded(number % len(STRATEGIES), int(draw() * 2**28), length)
            buffered = plain.buffered
            if settings.sends == "both":
                buffered = number % 2 == 0 or self.needs_buffers
            if number == 1 and buffered != plain.buffered and seen.sent:
                yield replace(plain, buffered=buffered)
            else:
                late = seen.has_choices and number % 3 != 0
                yield replace(plain, buffered=buffered, schedule=drawn, late=late)

    def _sample(self) -> Iterator[Judged]:
        first = (self._job - 1) % self._jobs  # the plain run was job 0's
        for trial in itertools.islice(self.schedules(), first, None, self._jobs):
            yield *self._checker.check(trial), True

    def _first_faults(self) -> Iterator[Trial]:
        reference = self._checker.plain_run(self._plain)
        return self._next_faults(reference) if reference.error is None else iter(())

    def _next_faults(self, run: Run) -> Iterator[Trial]:
        before = run.trial.injections
        if len(before) < self._settings.faults:
            for point in run.seen.further_points():
                yield replace(run.trial, injections=(*before, point))

    def _with_faults(self) -> Iterator[Judged]:
        """All runs with one fault come first, so that a failure is shown with the fewest."""
        trials = list(self._first_faults())[self._job :: self._jobs]
        while trials:
            earlier, trials = trials, []
            for trial in earlier:
                run, failure = self._checker.check(trial)
                yield run, failure, True
                if failure is None:
                    trials += self._next_faults(run)


class ExhaustiveRound(Round):
    """In place of the sample, it tries every outcome of matching with each kind of sends."""

    def __init__(
        self, checker: Checker, settings: Settings, plain: Trial, share: tuple[int, int]
    ) -> None:
        super().__init__(checker, settings, plain, share)
        self.is_over = False  # it has no run left to make
        self.gap: str | None = None  # why it has left outcomes out, even so
        self.assumptions: set[str] = set()  # those that its runs have called for
        self._runs = 0
        self._search: Search | None = None
        # Whether sends are buffered, for the current search and for any that is still to come.
        self._buffering = [True, False] if settings.sends == "both" else [plain.buffered]
        # For each line with a loop that was taken to be a wait, a trial that leads up to it.
        self._ways_to_loops: dict[Site | None, Trial] = {}

    def __iter__(self) -> Iterator[Judged]:
        has_failed = False
        for run, failure, counts in self._all_runs():
            # A program that does not repeat itself would be blamed for the wrong thing.
            if failure is not None and not has_failed and run.seen.hang is None:
                has_failed = True
                if repeat := self._failure_to_repeat():
                    yield repeat
                    return
            yield run, failure, counts
        self.is_over = not self._buffering
        # This comes last, since a change after a run's last choice shows in no other way.
        if repeat := self._failure_to_repeat():
            yield repeat

    def progress(self) -> str:
        """How far it has come."""
        text = f"after {counted(self._runs, 'run')}"
        if self._settings.faults:
            text += " without a fault"
        if self._search is None:
            has_only_faults = self._settings.faults and not self._buffering
            return f"{text}, with runs that have one still to go" if has_only_faults else text
        kind, share = "buffered" if self._buffering[0] else "unbuffered", self._search.share_done()
        if share <= _TRUSTED_SHARE:
            text += f", roughly {share:.0%} of the way through with {kind} sends, and"
        return f"{text} with at least {self._search.ways_left():,} to go"

    def _all_runs(self) -> Iterator[Judged]:
        plain = self._checker.plain_run(self._plain)
        yield plain, self._checker.judge(plain), self._job == 0 and plain.seen.hang is not None
        yield from _in_turn(self._with_faults(), self._outcomes())
        if self._ways_to_loops and not self._buffering and not self.gap:
            yield from self._other_misses()

    def _failure_to_repeat(self) -> Judged | None:
        """Make the plain run again. If it differs, the search is over."""
        reference = self._checker.plain_run(self._plain)
        run, failure = self._checker.check(self._plain)
        if _calls(run) != _calls(reference) and run.seen.hang is None:
            failure = _no_repeat()
        if failure is None or failure.kind not in ("nondeterminism", "hang"):
            return None
        self.is_over, self.gap = True, caveats.NO_REPEAT
        return run, failure, self._job == 0

    def _outcomes(self) -> Iterator[Judged]:
        limit, has_sent = len(range(self._job, self._settings.runs, self._jobs)), False
        while self._buffering and self._runs < limit:
            self._search = self._search or Search(self._share)
            run, failure, counts = self._try_next(self._search)
            self._runs += counts
            has_sent |= run.seen.sent
            if self.gap == caveats.NO_REPEAT:
                self._buffering = []
            elif self._search.is_over:
                self._search, self._buffering = None, self._buffering[1:] if has_sent else []
            yield run, failure, counts

    def _other_misses(self) -> Iterator[Judged]:
        """Test the belief that the loops which were taken to be waits do nothing but wait.

        Runs from the start reach most of them. For each of the others, the search's answers are
        repeated up to its first poll.
        """
        way: Trial | None = replace(self._plain, late=True)
        while way is not None:
            for misses in _OTHER_MISSES:
                run = self._checker.runner.run(replace(way, misses=misses))
                if run.seen.hang is None:  # or its loops are just slow, which shows nothing
                    if misses > MAX_MISSES and run.seen.controller.loops.has_given_up:
                        self.gap = caveats.NO_WAIT
                    yield run, self._checker.judge(run), True
            for site in list(run.seen.controller.loops.firsts):
                self._ways_to_loops.pop(site, None)
            way = self._ways_to_loops.popitem()[1] if self._ways_to_loops else None

    def _try_next(self, search: Search) -> Judged:
        strategy = Exhaustive(search)
        trial = replace(self._plain, buffered=self._buffering[0], late=True)
        run = self._checker.runner.run(trial, strategy=strategy)
        departures = strategy.departures.copy()  # after a hang, a device may still add to them
        run.trial = replace(trial, answers=tuple(departures.items()))
        if run.seen.hang is not None:
            return run, self._checker.judge(run), True
        if strategy.has_strayed or len(strategy.questions) < len(search.forks):
            self.gap = caveats.NO_REPEAT
            return run, _no_repeat(), True
        counts = search.advance(strategy.questions)
        self._note_assumptions(run)
        if search.is_cut_short:
            self.gap = caveats.ENDLESS
        elif strategy.was_hurried or run.seen.controller.has_hurried_failure:
            self.gap = caveats.LONG_HOLD
        elif run.seen.controller.loops.has_given_up:
            self.gap = caveats.NO_WAIT
        return run, None if strategy.is_redundant else self._checker.judge(run), counts

    def _note_assumptions(self, run: Run) -> None:
        loops, answers = run.seen.controller.loops, run.seen.controller.answers
        is_needed = {
            caveats.LENDING: run.seen.lent_out,
            caveats.POLLING: loops.by_misses,
            caveats.SLEEPING: loops.by_sleep,
        }
        self.assumptions.update(text for text in is_needed if is_needed[text])
        self.assumptions.update(run.seen.assumptions)
        for site, first in loops.firsts.items():
            if site not in self._ways_to_loops:
                before = [asked for asked, _ in answers].index(first)
                self._ways_to_loops[site] = replace(run.trial, answers=tuple(answers[:before]))


def _in_turn(*sources: Iterator[Judged]) -> Iterator[Judged]:
    """One of each, again and again, so that a limit on time leaves none of them out."""
    waiting = deque(sources)
    while waiting:
        if (judged := next(waiting[0], None)) is None:
            waiting.popleft()
        else:
            waiting.rotate(-1)
            yield judged


def _calls(run: Run) -> tuple[int, bool]:
    return run.seen.controller.calls, run.error is None


def _no_repeat() -> Failure:
    error = MismatchError(
        f"{caveats.NO_REPEAT}: it made other calls in two runs of one schedule, so no search of it "
        "can be complete. Look for an unseeded generator, a clock, or state that outlives a run."
    )
    return Failure("nondeterminism", error)
