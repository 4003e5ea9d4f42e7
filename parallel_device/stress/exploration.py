"""`explore`."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Literal, cast

from device_thread import checks
from parallel_device.host.progress import progress_bar
from parallel_device.stress import caveats, telling, tokens
from parallel_device.stress.checking import Checker
from parallel_device.stress.replaying import command_for, name_checksum, with_token
from parallel_device.stress.report import Failure, Report, counted, signature
from parallel_device.stress.rounds import ExhaustiveRound, Round
from parallel_device.stress.running import Program, Run, Runner
from parallel_device.stress.settings import Sends, Settings
from parallel_device.stress.shrinking import Shrinker
from parallel_device.stress.trial import Kind, Layout, Seeded, Trial

MAX_FAILURES = 10
"""An exploration ends early with so many distinct ones."""

DeviceChoices = int | Mapping[str, int] | Iterable[int | Mapping[str, int]]


def explore(
    program: Program,
    *,
    devices: DeviceChoices = (2, 3, 4),
    runs: int | None = None,
    seed: int = 0,
    exhaustive: bool = False,
    sends: Sends = "both",
    faults: int = False,
    preempt: Literal["calls", "lines"] = "calls",
    same_across_devices: bool = False,
    duration: float | None = None,
    progress: bool = False,
    max_switches: int = 1_000_000,
    max_seconds: float = 10.0,
) -> Report:
    """Run `program(device)` on simulators under many schedules, and report how it can fail.

    Args:
        devices: the counts or meshes to try.
        runs: how many schedules for each of them: 200, or at most 10,000 if `exhaustive`.
        seed: fixes the schedules. The program's own `rng()` has the seed 0 in every run.
        exhaustive: try every outcome of matching, in place of a sample of schedules.
            `report.complete` says whether none is left.
        sends: whether a `send` waits for its `recv`: "buffered", "unbuffered" or "both" in turn.
        faults: also inject a failure at each call in turn, and for 2 at each pair of calls. The
            program must raise it, or return the fault-free result.
        preempt: "lines" also switches devices between the lines of the program's own code.
        same_across_devices: the result must be close to the one on one device.
        duration: begin no run after so many real seconds.
        progress: draw a bar on a terminal.
        max_switches, max_seconds: a run that passes either counts as a hang.

    >>> import parallel_device as pdev
    >>> def add_up():
    ...     return pdev.send(1, 0) if pdev.rank() else sum(pdev.recv() for _ in range(3))
    >>> report = explore(lambda device: device.collect(add_up), devices=4, exhaustive=True)
    >>> report.ok, report.complete, report.runs
    (True, True, 12)
    """
    settings = Settings.checked(
        devices=devices,
        runs=runs,
        seed=seed,
        exhaustive=exhaustive,
        sends=sends,
        faults=faults,
        preempt=preempt,
        same_across_devices=same_across_devices,
        duration=duration,
        max_switches=max_switches,
        max_seconds=max_seconds,
    )
    exploration = Exploration(program, settings)
    with progress_bar("stress", settings.total_runs, shown=progress) as advance:
        exploration.run(advance)
    return exploration.report()


class Exploration:
    """One search. Any thread may call `report`, while it runs or after a Ctrl-C.

    `command` makes a token's replay command. With `share=(i, n)` it makes the i-th of n parts of
    the runs.
    """

    def __init__(
        self,
        program: Program,
        settings: Settings,
        command: Callable[[str], str] | None = None,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        checks.function(program, "program")
        self._program = program
        self._settings = settings
        self._command = command or command_for(program)
        self._share = share
        # Only the thread in `run` writes these. `report` copies each one atomically.
        self._failures: dict[str, Failure] = {}  # by signature
        self._warnings: dict[str, None] = {}
        self._runs = 0
        self._began = time.monotonic()
        self._explored: list[Layout] = []
        self._exhausted: list[ExhaustiveRound] = []

    def report(self) -> Report:
        """What has been found."""
        rounds = list(self._exhausted)
        complete = len(rounds) == len(self._settings.layouts)
        assumptions, sends = list(caveats.ALWAYS), self._settings.sends
        if self._settings.faults:
            assumptions.append(
                caveats.FAULTS.format(sends="buffered" if sends == "both" else sends)
            )
        if sends != "both":
            assumptions.append(caveats.SENDS.format(sends=sends))
        assumptions += sorted({text for each in rounds for text in each.assumptions})
        return Report(
            list(self._failures.values()),
            list(self._warnings),
            self._runs,
            time.monotonic() - self._began,
            complete,
            assumptions if complete else [],
        )

    def run(self, advance: Callable[[int], None]) -> None:
        """Search, and call `advance(1)` after each schedule."""
        settings = self._settings
        with Runner(self._program, settings.max_switches, settings.max_seconds) as runner:
            checker = Checker(runner, settings.same_across_devices)
            for done, layout in enumerate(settings.layouts):
                # Each layout gets an equal part of the time that is left.
                left = self._began + settings.duration - time.monotonic()
                deadline = time.monotonic() + left / (len(settings.layouts) - done)
                self._search(checker, settings.plain(layout), deadline, advance)
                self._explored.append(layout)
                if self._early_end():
                    break

    def _search(
        self, checker: Checker, plain: Trial, deadline: float, advance: Callable[[int], None]
    ) -> None:
        kind = ExhaustiveRound if self._settings.exhaustive else Round
        round_ = kind(checker, self._settings, plain, self._share)
        before, is_late = self._runs, False
        for run, failure, counts in round_:
            number = self._runs - before + 1
            self._runs += counts
            advance(counts and not run.trial.injections)
            for crossing in run.seen.crossed:
                self._warnings[telling.crossing(*crossing)] = None
            self._warnings.update(dict.fromkeys(run.seen.warnings))
            if failure is not None and signature(failure) not in self._failures:
                self._confirm_and_shrink(checker, run, failure, number)
            round_.needs_buffers = "buffering" in self._failures
            is_late = time.monotonic() > deadline
            if is_late or self._early_end():
                break
        if isinstance(round_, ExhaustiveRound):
            self._conclude(round_, plain, is_late)
        elif is_late and not self._early_end():
            self._warnings["the duration ran out before all runs were made"] = None

    def _early_end(self) -> str | None:
        """Why there is no point in more runs."""
        if "hang" in self._failures:
            return "a hang"
        return f"{MAX_FAILURES} failures" if len(self._failures) >= MAX_FAILURES else None

    def _conclude(self, round_: ExhaustiveRound, plain: Trial, is_late: bool) -> None:
        """Count an exhaustive round as complete, or say why it is not."""
        if not round_.is_over:
            limit = "duration" if is_late else "runs"
            cause = self._early_end() or f"its limit on {limit}"
            why = f"it ended at {cause}, {round_.progress()}"
        elif round_.gap:
            why = round_.gap
        elif not all(failure.confirmed for failure in self._failures.values()):
            why = caveats.NO_REPEAT
        else:
            self._exhausted.append(round_)
            return
        job, jobs = self._share
        whose = f"the share of job {job + 1} in " * (jobs > 1)
        where = counted(plain.count, "device")
        self._warnings[f"{whose}the search on {where} is not complete: {why}"] = None

    def _confirm_and_shrink(
        self, checker: Checker, run: Run, failure: Failure, number: int
    ) -> None:
        """Confirm and shrink a new failure. It is in the report from the first moment."""
        key = signature(failure)

        def keep(run: Run, failure: Failure) -> None:
            token = self._token(run, cast(Kind, failure.kind))
            self._failures[key] = with_token(failure, run, token, self._command, number)

        keep(run, failure)
        shrinker = Shrinker(checker, run, failure)
        if not shrinker.confirm():
            self._failures[key] = replace(self._failures[key], confirmed=False)
            return
        shrinker.shrink(
            lambda plain: Round(checker, self._settings, plain, (0, 1)).trials(), self._explored
        )
        choices = len(shrinker.run.seen.controller.switches) + len(shrinker.run.trial.answers)
        if choices <= max(tokens.MAX_SWITCHES, len(run.trial.answers)):
            keep(shrinker.run, shrinker.failure)

    def _token(self, run: Run, kind: Kind) -> str:
        trial, controller = run.trial, run.seen.controller
        if not isinstance(trial.schedule, Seeded):
            trial = replace(
                trial, schedule=tuple((s.moment, s.chosen) for s in controller.switches)
            )
        limits = self._settings.max_switches, math.ceil(self._settings.max_seconds * 1000)
        name = name_checksum(self._program)
        return tokens.encode(tokens.Token(trial, kind, controller.shape, name, limits))
