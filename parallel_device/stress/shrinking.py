"""Making a failure as small as it can be: fewest devices, switches and late messages."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from parallel_device.stress.checking import Checker
from parallel_device.stress.report import Failure, signature
from parallel_device.stress.running import Run
from parallel_device.stress.trial import Script, Seeded, Trial

T = TypeVar("T")

_MAX_TRIALS = 600
_MAX_SECONDS = 20.0
_SCHEDULES_PER_COUNT = 40
_SMALLER_COUNTS = 6


class Shrinker:
    """Keeps the smallest `run` whose `failure` still looks like the first."""

    def __init__(self, checker: Checker, run: Run, failure: Failure) -> None:
        self._checker = checker
        self.run, self.failure = run, failure
        self._signature = signature(failure)
        self._trials = 0
        self._deadline = time.monotonic() + _MAX_SECONDS

    def confirm(self) -> bool:
        """Whether the failure comes again."""
        return self._fails(self.run.trial)

    def shrink(self, vary: Callable[[Trial], Iterator[Trial]], explored: Iterable[object]) -> None:
        """Shrink within a budget. `vary` gives the trials for a plain one."""
        if self.failure.kind == "hang":  # each try would cost the whole limit
            return
        self._fewer_devices(vary, set(explored))
        if not self.run.trial.buffered and not self.run.trial.never_buffered:
            self._fails(replace(self.run.trial, buffered=True))
        self._without_late_messages()
        if self._fails(replace(self.run.trial, schedule=(), answers=())):
            self._without_late_messages()
            return
        if isinstance(self.run.trial.schedule, Seeded):
            answers = tuple(self.run.seen.controller.answers)
            if not self._fails(replace(self.run.trial, schedule=self._script(), answers=answers)):
                return
        self._fewer_switches()
        self._fewer(lambda: self.run.trial.answers, lambda x: replace(self.run.trial, answers=x))
        self._without_late_messages()
        self._shorter_ending()

    def _without_late_messages(self) -> None:
        if self.run.trial.late:
            self._fails(replace(self.run.trial, late=False, answers=(), misses=0))

    def _fewer_devices(
        self, vary: Callable[[Trial], Iterator[Trial]], explored: set[object]
    ) -> None:
        trial = self.run.trial
        if not isinstance(trial.devices, int):
            return
        passes_plain_run = trial != trial.plain() and self._checker.plain_run(trial).error is None
        for count in range(2, min(trial.devices, 2 + _SMALLER_COUNTS)):
            plain = replace(trial.plain(), devices=count)
            # A program that is not meant for so few devices fails there for reasons of its own.
            if count in explored or (
                passes_plain_run and self._checker.plain_run(plain).error is not None
            ):
                continue
            if any(map(self._fails, itertools.islice(vary(plain), _SCHEDULES_PER_COUNT))):
                return

    def _fewer_switches(self) -> None:
        self._fewer(self._script, lambda script: replace(self.run.trial, schedule=script))

    def _fewer(
        self, kept: Callable[[], tuple[T, ...]], trial_with: Callable[[tuple[T, ...]], Trial]
    ) -> None:
        """Delta debugging: drop runs of the choices that `run` has `kept`, in ever shorter runs."""
        choices = kept()
        size = 2 * len(choices)
        while choices and self._has_budget():
            size, before = max(1, min(size // 2, len(choices))), len(choices)
            stop = len(choices)
            while stop > 0 and self._has_budget():
                start = max(0, stop - size)
                if self._fails(trial_with(choices[:start] + choices[stop:])):
                    choices = kept()  # without those that no longer come up
                stop = min(start, len(choices))
            if size == 1 and len(choices) == before:
                break

    def _shorter_ending(self) -> None:
        """Put one new switch in place of the last few, which no dropping of switches can do."""
        trial, script = self.run.trial, self._script()
        for kept in range(len(script) - 1):
            if not self._has_budget():
                return
            self._trials += 1
            start = self._checker.runner.run(replace(trial, schedule=script[:kept]))
            for switch in start.seen.controller.untried:
                if self._fails(replace(trial, schedule=(*script[:kept], switch))):
                    self._fewer_switches()
                    return

    def _script(self) -> Script:
        return tuple((s.moment, s.chosen) for s in self.run.seen.controller.switches)

    def _has_budget(self) -> bool:
        return self._trials < _MAX_TRIALS and time.monotonic() < self._deadline

    def _fails(self, trial: Trial) -> bool:
        if self._trials and not self._has_budget():
            return False
        self._trials += 1
        run, failure = self._checker.check(trial)
        if failure is None or signature(failure) != self._signature:
            return False
        self.run, self.failure = run, failure
        return True
