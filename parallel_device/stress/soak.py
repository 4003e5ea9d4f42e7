"""The soak: a program on real threads, again and again, with something disturbing each run."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable
from typing import NamedTuple

from device_thread import DeviceThread
from device_thread.errors import (
    DeadlineExceededError,
    MismatchError,
)
from parallel_device.runtime.failures import outcomes, stacks
from parallel_device.stress import comparing
from parallel_device.stress.disturbances import (
    DISTURBANCES,
    RIVAL,
    Disturbance,
    DisturbedDevice,
    second_host,
)
from parallel_device.stress.exploration import MAX_FAILURES, Settings
from parallel_device.stress.leaks import Leaks, tracing_memory
from parallel_device.stress.running import Program, result_of
from parallel_device.stress.trial import Layout, Trial

_FIRST_CENSUS = len(DISTURBANCES)  # by then, whatever is made on first use has been made


class Upset(NamedTuple):
    """One way in which the program fails on real threads."""

    kind: str
    error: BaseException
    devices: int
    circumstances: str


class Soak:
    """One soak. Any thread may read `upsets`, `warnings` and `runs` meanwhile.

    With `share=(i, n)` it makes the i-th of n parts of the runs.
    """

    def __init__(self, program: Program, settings: Settings, share: tuple[int, int] = (0, 1)):
        self.upsets: dict[object, Upset] = {}
        self.warnings: dict[str, None] = {}
        self.runs = 0
        self._program = program
        self._settings = settings
        self._numbers = range(share[0], settings.runs, share[1])
        self._random = random.Random(f"{settings.seed} {share[0]}")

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
        return "hang" in self.upsets or len(self.upsets) >= MAX_FAILURES

    def _soak(self, layout: Layout, deadline: float, advance: Callable[[int], None]) -> None:
        count, began = Trial(layout, 0).count, time.monotonic()
        calm = Disturbance("no disturbance", 0, 0)
        expected = self._try(layout, calm, None)
        if expected is None:
            self.runs += 1
            return
        leaks = Leaks(patience=1 + time.monotonic() - began)
        points, made = next(calm.points), 0
        for made, kind in zip(range(1, len(self._numbers) + 1), itertools.cycle(DISTURBANCES)):
            self._try(layout, Disturbance(kind, points, self._random.getrandbits(64)), expected)
            self.runs += 1
            advance(1)
            if self._is_over():
                return
            if made >= _FIRST_CENSUS and made.bit_count() == 1:
                leaks.count(made)
            if time.monotonic() > deadline:
                self.warnings["the duration ran out before all runs were made"] = None
                break
        if made < 4 * _FIRST_CENSUS:
            self.warnings[f"leaks go unseen in fewer than {4 * _FIRST_CENSUS} runs a job"] = None
        for kind, text in leaks.found():
            upset = Upset(kind, ResourceWarning(text), count, f"{made} disturbed runs")
            self.upsets.setdefault(kind, upset)

    def _try(
        self, layout: Layout, disturbance: Disturbance, expected: comparing.Snapshot | None
    ) -> comparing.Snapshot | None:
        """Run once, note what is wrong, and return the result if there is one."""

        def note(kind: str, error: BaseException, *detail: object) -> None:
            upset = Upset(kind, error, Trial(layout, 0).count, disturbance.kind)
            self.upsets.setdefault((kind, *detail) if detail else kind, upset)

        host = DeviceThread("soak host")
        try:
            host.start_execute(self._call, layout, disturbance)
            outcome: comparing.Snapshot | BaseException = host.join(self._settings.max_seconds)
        except DeadlineExceededError:
            note("hang", _hang_error(self._settings.max_seconds))
            host.close(0)
            return None
        host.close()
        if isinstance(outcome, BaseException):
            if not disturbance.explains(outcome):
                note("error", outcome, type(outcome), stacks.raised_at(outcome))
            return None
        if expected is not None and (found := comparing.difference(expected, outcome)):
            text = f"{found[0]} is {found[2]}, and was {found[1]} in the undisturbed run."
            if disturbance.injected:
                text += " The program must let the error out, or repeat the work."
            note("recovery" if disturbance.injected else "nondeterminism", MismatchError(text))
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
