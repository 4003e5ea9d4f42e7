"""Making a failure as small as it can be: fewest devices, faults and switches."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from parallel_device.stress.checking import Checker
from parallel_device.stress.report import Failure, signature
from parallel_device.stress.running import Run
from parallel_device.stress.trial import Script, Trial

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
        trial = self.run.trial
        if not trial.buffered:
            self._fails(replace(trial, buffered=True))
        if not self._fails(replace(self.run.trial, schedule=())):
            self._fewer_switches()
            self._shorter_ending()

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
        """Delta debugging: drop runs of switches, in ever shorter runs."""
        script = self._script()
        if not self._fails(replace(self.run.trial, schedule=script)):
            return
        size = len(script)
        while script and self._has_budget():
            size, before = max(1, min(size, len(script)) // 2), len(script)
            stop = len(script)
            while stop > 0 and self._has_budget():
                start = max(0, stop - size)
                if self._fails(replace(self.run.trial, schedule=script[:start] + script[stop:])):
                    script = self._script()  # without those that no longer come up
                stop = min(start, len(script))
            if size == 1 and len(script) == before:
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
