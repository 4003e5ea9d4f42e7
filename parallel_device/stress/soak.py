"""The soak: a program on real threads, again and again, with something disturbing each run."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable

from device_thread import DeviceThread
from device_thread.errors import DeadlineExceededError, MismatchError
from parallel_device.runtime.failures import outcomes, stacks
from parallel_device.stress import comparing
from parallel_device.stress.disturbances import (
    DISTURBANCES,
    RIVAL,
    Disturbance,
    DisturbedDevice,
    second_host,
)
from parallel_device.stress.exploration import MAX_FAILURES
from parallel_device.stress.leaks import Leaks, tracing_memory
from parallel_device.stress.report import CommandKind, Failure, Report, signature
from parallel_device.stress.running import Program, result_of
from parallel_device.stress.settings import Settings
from parallel_device.stress.trial import Kind, Layout, Trial

_WARM_UP_RUNS = len(DISTURBANCES)  # by then, whatever is made on first use has been made


class Soak:
    """One soak. Any thread may call `report`, while it runs or after a Ctrl-C.

    `command` is what repeats it. With `share=(i, n)` it makes the i-th of n parts of the runs.
    """

    def __init__(
        self, program: Program, settings: Settings, command: str, share: tuple[int, int] = (0, 1)
    ) -> None:
        self._program = program
        self._settings = settings
        self._command = command
        self._numbers = range(share[0], settings.runs, share[1])
        self._random = random.Random(f"{settings.seed} {share[0]}")
        # Only the thread in `run` writes these. `report` copies each one atomically.
        self._failures: dict[str, Failure] = {}  # by signature
        self._warnings: dict[str, None] = {}
        self._runs = 0

    def report(self) -> Report:
        """What has been found."""
        return Report(list(self._failures.values()), list(self._warnings), self._runs)

    def run(self, advance: Callable[[int], None]) -> None:
        """Soak, and call `advance(1)` after each run. A hang ends it, and leaves threads behind."""
        layouts, end = self._settings.layouts, time.monotonic() + self._settings.duration
        with tracing_memory():
            for done, layout in enumerate(layouts):
                now = time.monotonic()
                self._soak(layout, now + (end - now) / (len(layouts) - done), advance)
                if self._is_over():
                    return

    def _is_over(self) -> bool:
        return "hang" in self._failures or len(self._failures) >= MAX_FAILURES

    def _soak(self, layout: Layout, deadline: float, advance: Callable[[int], None]) -> None:
        began = time.monotonic()
        baseline = Disturbance("no disturbance", 0, 0)
        expected = self._run_once(layout, baseline, None)
        if expected is None:
            self._runs += 1
            return
        leaks = Leaks(join_seconds=1 + time.monotonic() - began)
        points, made = next(baseline.points), 0
        for made, kind in zip(range(1, len(self._numbers) + 1), itertools.cycle(DISTURBANCES)):
            self._run_once(
                layout, Disturbance(kind, points, self._random.getrandbits(64)), expected
            )
            self._runs += 1
            advance(1)
            if self._is_over():
                return
            if made >= _WARM_UP_RUNS and made.bit_count() == 1:
                leaks.sample(made)
            if time.monotonic() > deadline:
                self._warnings["the duration ran out before all runs were made"] = None
                break
        if made < 4 * _WARM_UP_RUNS:
            self._warnings[f"leaks go unseen in fewer than {4 * _WARM_UP_RUNS} runs a job"] = None
        for kind, text in leaks.found():
            self._record(kind, ResourceWarning(text), layout, f"{made} disturbed runs")

    def _record(
        self, kind: Kind | CommandKind, error: BaseException, layout: Layout, disturbance: str
    ) -> None:
        devices = Trial(layout, 0).count
        failure = Failure(kind, error, devices=devices, steps=(disturbance,), command=self._command)
        self._failures.setdefault(signature(failure), failure)

    def _run_once(
        self, layout: Layout, disturbance: Disturbance, expected: comparing.Snapshot | None
    ) -> comparing.Snapshot | None:
        """Run once, record what is wrong, and return the result if there is one."""
        host = DeviceThread("soak host")
        try:
            host.start_execute(self._call, layout, disturbance)
            outcome: comparing.Snapshot | BaseException = host.join(self._settings.max_seconds)
        except DeadlineExceededError:
            self._record("hang", _hang_error(self._settings.max_seconds), layout, disturbance.kind)
            host.close(0)
            return None
        host.close()
        if isinstance(outcome, BaseException):
            if not disturbance.explains(outcome):
                self._record("error", outcome, layout, disturbance.kind)
            return None
        if expected is not None and (found := comparing.difference(expected, outcome)):
            text = f"{found[0]} is {found[2]}, and was {found[1]} in the undisturbed run."
            if disturbance.injected:
                text += " The program must let the error out, or repeat the work."
            kind: Kind = "recovery" if disturbance.injected else "nondeterminism"
            self._record(kind, MismatchError(text), layout, disturbance.kind)
        return outcome

    def _call(self, layout: Layout, disturbance: Disturbance) -> comparing.Snapshot | BaseException:
        try:
            with DisturbedDevice(layout, disturbance) as device, contextlib.ExitStack() as stack:
                if disturbance.kind == RIVAL:
                    stack.enter_context(second_host(device))
                return result_of(self._program, device)
        except BaseException as error:
            return error


def _hang_error(seconds: float) -> DeadlineExceededError:
    error = DeadlineExceededError(f"the run took more than max_seconds={seconds:g} real seconds")
    for note in stacks.by_thread_name():
        outcomes.add_note(error, note)
    return error
