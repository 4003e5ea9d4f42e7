"""Which runs a search makes on one layout of devices."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

from device_thread.errors import MismatchError
from parallel_device.stress.checking import Checker
from parallel_device.stress.exhaustive import MAX_DEPARTURES, Exhaustive, Search
from parallel_device.stress.report import Failure, counted
from parallel_device.stress.running import Run
from parallel_device.stress.settings import Settings
from parallel_device.stress.strategies import STRATEGIES
from parallel_device.stress.trial import Seeded, Trial

Judged: TypeAlias = tuple[Run, Failure | None, bool]
"""A run, what is wrong with it, and whether it counts: other jobs may make the same one."""

NO_REPEAT = "the program does not repeat itself"


class Round:
    """The plain run, then those with faults, and then a sample of schedules.

    With `share=(i, n)` it makes only the i-th of n parts of them.
    """

    def __init__(
        self, checker: Checker, settings: Settings, plain: Trial, share: tuple[int, int]
    ) -> None:
        self.needs_buffers = False  # set once it is known, which leaves no point in going without
        self._checker = checker
        self._settings = settings
        self._plain = plain
        self._job, self._jobs = self._share = share

    def __iter__(self) -> Iterator[Judged]:
        # Every job repeats the plain run, to learn whether results can be compared.
        yield *self._checker.check(self._plain), self._job == 0
        yield from self._with_faults()
        for trial in itertools.islice(
            self.schedules(), (self._job - 1) % self._jobs, None, self._jobs
        ):
            yield *self._checker.check(trial), True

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
                trials += self._next_faults(run) if failure is None else ()


class ExhaustiveRound(Round):
    """In place of the sample, it tries every outcome of matching with each kind of sends."""

    def __init__(
        self, checker: Checker, settings: Settings, plain: Trial, share: tuple[int, int]
    ) -> None:
        super().__init__(checker, settings, plain, share)
        self.is_over = False  # it has no run left to make
        self.gap: str | None = None  # why it has left outcomes out, even so
        self.has_waited = False  # it has taken a loop of polls for a wait
        self._runs = 0
        self._search: Search | None = None
        # Whether sends are buffered, for the current search and for any that is still to come.
        self._kinds = [True, False] if settings.sends == "both" else [plain.buffered]

    def __iter__(self) -> Iterator[Judged]:
        reference = self._checker.plain_run(self._plain)
        run, failure = self._checker.check(self._plain)
        if _calls(run) != _calls(reference) and run.seen.hang is None:
            failure = _no_repeat()
        if failure is not None and failure.kind == "nondeterminism":
            self.is_over, self.gap = True, NO_REPEAT
        yield run, failure, self._job == 0 and (self.is_over or run.seen.hang is not None)
        if self.is_over:
            return
        yield from self._with_faults()
        limit, has_sent = len(range(self._job, self._settings.runs, self._jobs)), run.seen.sent
        while not self.is_over and self._runs < limit:
            self._search = self._search or Search(self._share)
            run, failure, counts = self._try_next(self._search)
            self._runs += counts
            has_sent |= run.seen.sent
            if self._search.is_over:
                self._search, self._kinds = None, self._kinds[1:] if has_sent else []
                self.is_over |= not self._kinds
            yield run, failure, counts

    def progress(self) -> str:
        """How far it has come."""
        text = f"after {counted(self._runs, 'run')}"
        if self._search is not None:
            kind = "buffered" if self._kinds[0] else "unbuffered"
            share = min(self._search.share_done(), 0.99)
            text += (
                f", roughly {share:.0%} of the way through with {kind} sends, "
                f"and with at least {self._search.ways_left():,} to go"
            )
        return text

    def _try_next(self, search: Search) -> Judged:
        strategy = Exhaustive(search)
        trial = replace(self._plain, buffered=self._kinds[0], late=True)
        run = self._checker.runner.run(trial, strategy=strategy)
        run.trial = replace(trial, answers=tuple(strategy.departures.items()))
        if run.seen.hang is not None:
            return run, self._checker.judge(run), True
        if strategy.has_strayed or len(strategy.questions) < len(search.forks):
            self.is_over, self.gap = True, NO_REPEAT
            return run, _no_repeat(), True
        counts = search.advance(strategy.questions)
        self.has_waited |= run.seen.controller.has_waited
        if search.is_cut_short:
            self.gap = (
                f"no run takes more than {MAX_DEPARTURES} late messages and missed polls. A loop "
                "that goes on communicating until a message comes offers no end of them"
            )
        elif strategy.was_hurried or run.seen.controller.has_hidden_answers:
            self.gap = "a device went on through a long loop that was taken to be a wait"
        return run, None if strategy.is_redundant else self._checker.judge(run), counts


def _calls(run: Run) -> tuple[int, bool]:
    return run.seen.controller.calls, run.error is None


def _no_repeat() -> Failure:
    error = MismatchError(
        f"{NO_REPEAT}: it made other calls in two runs of one schedule, so no search of it can be "
        "complete. Look for an unseeded generator, a clock, or state that outlives a run."
    )
    return Failure("nondeterminism", error)
