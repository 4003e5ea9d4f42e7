"""`explore` and `replay`."""

import inspect
import math
import os
import random
import shlex
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from device_thread import checks
from device_thread.errors import FailedPreconditionError, InvalidArgumentError
from parallel_device.host.progress import progress_bar
from parallel_device.rules.topology import Topology
from parallel_device.runtime.failures import outcomes as notes
from parallel_device.stress import report, tokens
from parallel_device.stress.checking import Checker
from parallel_device.stress.report import Failure, Report, signature
from parallel_device.stress.running import Program, Run, Runner
from parallel_device.stress.shrinking import Shrinker
from parallel_device.stress.strategies import STRATEGIES
from parallel_device.stress.trial import Injection, Kind, Layout, Seeded, Trial

MAX_FAILURES = 10
"""An exploration ends early with so many distinct ones."""

DeviceChoices = int | Mapping[str, int] | Iterable[int | Mapping[str, int]]


def explore(
    program: Program,
    *,
    devices: DeviceChoices = (2, 3, 4),
    runs: int = 200,
    seed: int = 0,
    faults: bool = False,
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
        runs: how many schedules for each of them, with sends buffered and unbuffered.
        seed: fixes the schedules. The program's own `rng()` has the seed 0 in every run.
        faults: also inject a failure at each call in turn. The program must raise it, or return
            the fault-free result.
        preempt: "lines" also switches devices between the lines of the program's own code.
        same_across_devices: the result must be close to the one on one device.
        duration: begin no run after so many real seconds.
        progress: draw a bar on a terminal.
        max_switches, max_seconds: a run that passes either counts as a hang.
    """
    settings = Settings.checked(
        devices,
        runs,
        seed,
        faults,
        preempt,
        same_across_devices,
        duration,
        max_switches,
        max_seconds,
    )
    exploration = Exploration(program, settings)
    with progress_bar("stress", settings.total_runs, shown=progress) as advance:
        exploration.run(advance)
    return exploration.report()


def replay(program: Program, token: str) -> None:
    """Run the failure of `token` again, and raise its error.

    If the program makes the same calls and no longer fails, return. If it has changed so that the
    schedule does not fit, raise `FailedPreconditionError`: that would be no evidence of a fix.
    """
    __tracebackhide__ = True
    failure = reproduce(program, token)
    if failure is not None:
        notes.add_note(failure.error, f"Replayed as {failure.kind}. {failure.recipe}")
        raise failure.error


def reproduce(
    program: Program, text: str, command: Callable[[str], str] | None = None
) -> Failure | None:
    """As `replay`, but return the failure."""
    checks.function(program, "program")
    token = tokens.decode(text)
    # Only a hang needs limits, and without them there is time for a debugger.
    switches, milliseconds = token.limits if token.kind == "hang" else (math.inf, math.inf)
    with Runner(program, switches, milliseconds / 1000) as runner:
        checker = Checker(runner, same_across_devices=token.kind == "device_count")
        run, failure = checker.check(token.trial, token.shape)
        if failure is not None:
            command = command or _command_for(program)
            return _with_token(failure, run, tokens.encode(token), command, number=1)
        cannot_compare = token.kind in ("nondeterminism", "recovery")
        if cannot_compare and (error := checker.plain_run(token.trial).error) is not None:
            raise error
    if token.program != name_checksum(program):
        problem = "it was made for a program of another name"
    elif not run.seen.controller.fits or (token.trial.injection and not run.seen.injected):
        problem = "the program now makes other calls, so the failing schedule could not be followed"
    else:
        return None
    raise FailedPreconditionError(
        f"the token no longer fits: {problem}. Nothing failed, but that shows nothing. "
        "Run the stress test again."
    )


@dataclass(frozen=True)
class Settings:
    """The checked options of an exploration."""

    layouts: tuple[Layout, ...]
    runs: int
    seed: int
    faults: bool
    lines: bool
    same_across_devices: bool
    duration: float
    max_switches: int
    max_seconds: float

    @classmethod
    def checked(
        cls,
        devices: Any,
        runs: int,
        seed: int,
        faults: bool,
        preempt: str,
        same_across_devices: bool,
        duration: float | None,
        max_switches: int,
        max_seconds: float,
    ) -> "Settings":
        """From the arguments of `explore`."""
        several = isinstance(devices, Iterable) and not isinstance(devices, Mapping | str)
        layouts = dict.fromkeys(map(_layout, devices if several else [devices]))
        if not layouts:
            raise InvalidArgumentError("devices is empty. Give counts such as (2, 3, 4).")
        if preempt not in ("calls", "lines"):
            raise InvalidArgumentError(
                f"preempt must be 'calls' or 'lines', not {checks.shown(preempt)}"
            )
        return cls(
            tuple(sorted(layouts, key=lambda layout: Trial(layout, 0).count)),
            checks.integer(runs, "runs", least=1),
            checks.integer(seed, "seed", least=0),
            bool(faults),
            preempt == "lines",
            bool(same_across_devices),
            checks.time_limit(duration, "duration"),
            checks.integer(max_switches, "max_switches", least=1),
            checks.amount(max_seconds, "max_seconds"),
        )

    @property
    def total_runs(self) -> int:
        """Not counting those with a fault, of which the program decides the number."""
        return self.runs * len(self.layouts)


class Exploration:
    """One search. Any thread may call `report`, while it runs or after a Ctrl-C.

    `command` makes a token's replay command. With `share=(i, n)` it makes only every n-th run.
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
        self._command = command or _command_for(program)
        self._share = share
        # Only the thread in `run` writes these. `report` copies each one atomically.
        self._failures: dict[str, Failure] = {}  # by signature
        self._warnings: dict[str, None] = {}
        self._runs = 0
        self._began = time.monotonic()
        self._explored: list[Layout] = []

    def report(self) -> Report:
        """What has been found."""
        seconds = time.monotonic() - self._began
        return Report(list(self._failures.values()), list(self._warnings), self._runs, seconds)

    def run(self, advance: Callable[[int], None]) -> None:
        """Search, and call `advance(1)` after each schedule."""
        settings = self._settings
        with Runner(self._program, settings.max_switches, settings.max_seconds) as runner:
            checker = Checker(runner, settings.same_across_devices)
            for done, layout in enumerate(settings.layouts):
                # Each layout gets an equal part of the time that is left.
                left = self._began + settings.duration - time.monotonic()
                deadline = time.monotonic() + left / (len(settings.layouts) - done)
                self._search(checker, Trial(layout, 0, settings.lines), deadline, advance)
                self._explored.append(layout)
                if "hang" in self._failures or len(self._failures) >= MAX_FAILURES:
                    break

    def _search(
        self, checker: Checker, plain: Trial, deadline: float, advance: Callable[[int], None]
    ) -> None:
        index, shares = self._share
        for number, trial in enumerate(self._trials(checker, plain)):
            # Every share repeats the plain run, to learn whether results can be compared.
            is_mine = number % shares == index
            if not is_mine and number:
                continue
            run, failure = checker.check(trial)
            self._runs += is_mine
            advance(is_mine and trial.injection is None)
            for crossing in run.seen.crossed:
                self._warnings[report.describe_crossing(*crossing)] = None
            if failure is not None and signature(failure) not in self._failures:
                self._confirm_and_shrink(checker, run, failure, number + 1)
            if run.seen.hang is not None or len(self._failures) >= MAX_FAILURES:
                return
            if time.monotonic() > deadline:
                self._warnings["the duration ran out before all runs were made"] = None
                return

    def _trials(self, checker: Checker, plain: Trial) -> Iterator[Trial]:
        """The plain trial, then those with a fault, then other schedules."""
        yield plain
        reference = checker.plain_run(plain)
        if self._settings.faults and reference.error is None:
            for step, counts in enumerate(reference.seen.calls):
                for rank, count in enumerate(counts):
                    for call in range(count):
                        yield replace(plain, injection=Injection(step, rank, call))
        draw = random.Random(f"{self._settings.seed} {plain.devices}").random
        length = max(1, reference.seen.controller.choices)
        for number in range(1, self._settings.runs):
            buffered = number % 2 == 0 or "buffering" in self._failures
            drawn = Seeded(number % len(STRATEGIES), int(draw() * 2**28), length)
            is_first_unbuffered = number == 1 and not buffered and reference.seen.sent
            yield replace(plain, buffered=buffered, schedule=() if is_first_unbuffered else drawn)

    def _confirm_and_shrink(
        self, checker: Checker, run: Run, failure: Failure, number: int
    ) -> None:
        """Confirm and shrink a new failure. It is in the report from the first moment."""
        key = signature(failure)

        def keep(run: Run, failure: Failure) -> None:
            token = self._token(run, cast(Kind, failure.kind))
            self._failures[key] = _with_token(failure, run, token, self._command, number)

        keep(run, failure)
        shrinker = Shrinker(checker, run, failure)
        if not shrinker.confirm():
            self._failures[key] = replace(self._failures[key], confirmed=False)
            return
        shrinker.shrink(lambda plain: self._trials(checker, plain), self._explored)
        if len(shrinker.run.seen.controller.switches) <= tokens.MAX_SWITCHES:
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


def _with_token(
    failure: Failure, run: Run, token: str, command: Callable[[str], str], number: int
) -> Failure:
    """`failure`, with all that it takes to repeat `run`."""
    return replace(
        failure,
        token=token,
        devices=run.trial.count,
        steps=report.describe(run),
        run=number,
        confirmed=True,
        command=command(token),
    )


def _layout(devices: Any) -> Layout:
    if isinstance(devices, str | list | tuple) or devices is None:
        raise InvalidArgumentError(
            f"devices must hold counts or meshes, such as (2, 3, 4), not {checks.shown(devices)}"
        )
    mesh = Topology(devices).mesh
    return tuple(mesh.axes.items()) if isinstance(devices, Mapping) else mesh.size


def _function(program: Program) -> Any:
    return inspect.unwrap(getattr(program, "func", program))


def name_checksum(program: Program) -> int:
    """What a token keeps of its program's name."""
    function = _function(program)
    return zlib.crc32(getattr(function, "__name__", type(function).__name__).encode()) & 0x3FFF


def _command_for(program: Program) -> Callable[[str], str]:
    """The command line if it can reach the program, and else the Python call."""
    code, name = getattr(program, "__code__", None), getattr(program, "__qualname__", "")
    if code is None or not name.isidentifier() or not os.path.isfile(code.co_filename):
        return lambda token: f'replay(program, "{token}")'
    file = code.co_filename
    file = os.path.relpath(file) if file.startswith(os.getcwd() + os.sep) else file
    target = shlex.quote(file if name == "main" else f"{file}:{name}")
    return lambda token: f"parallel-device stress {target} --replay {token}"
