"""Running one trial, with limits that hold whatever the program does."""

import ctypes
import inspect
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from device_thread import DeviceThread
from device_thread.errors import Cancelled, DeadlineExceededError
from parallel_device.runtime import blas
from parallel_device.runtime.failures import outcomes, stacks
from parallel_device.simulation.virtual_time import VirtualTime
from parallel_device.stress import comparing
from parallel_device.stress.controller import Controller, Shape
from parallel_device.stress.device import StressDevice
from parallel_device.stress.observations import Observations
from parallel_device.stress.strategies import Strategy, strategy_for
from parallel_device.stress.trial import Trial
from parallel_device.stress.writes import WriteWatch

Program: TypeAlias = Callable[[Any], Any]

_UNWIND_SECONDS = 1.0


@dataclass
class Run:
    """The outcome of a trial."""

    trial: Trial
    seen: Observations
    result: comparing.Snapshot | None = None
    error: BaseException | None = None
    timed_out: bool = False  # it hung in real time, so each repeat costs that time again


class Runner:
    """Runs trials of one program. Host code has its own thread, so a hang can be abandoned."""

    def __init__(self, program: Program, max_switches: float, max_seconds: float) -> None:
        self.program = program
        self._max_switches = max_switches
        self._max_seconds = max_seconds
        self._home = _home(program)
        self._host: DeviceThread | None = None

    def __enter__(self) -> Self:
        blas.limit.request(self, 1)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            if self._host is not None:
                self._host.close()
        finally:
            blas.limit.release(self)

    def run(
        self,
        trial: Trial,
        expected: Shape | None = None,
        *,
        strategy: Strategy | None = None,
        writes: WriteWatch | None = None,
    ) -> Run:
        """Run the program once, by the trial's own strategy unless another is given."""
        controller = Controller(strategy or strategy_for(trial), expected)
        writes = writes or WriteWatch()
        seen = Observations(trial, controller, writes, self._max_switches, self._home)
        host = self._host = self._host or DeviceThread("stress host")
        idents: list[int] = []
        try:
            host.start_execute(self._call, seen, idents)
            result, error = host.join(self._max_seconds)
        except DeadlineExceededError:
            error = _hang_error(f"took more than max_seconds={self._max_seconds:g} real seconds")
            self._tear_down(seen, idents, error)
            return Run(trial, seen, error=error, timed_out=True)
        except BaseException as interrupt:
            self._tear_down(seen, idents, interrupt)
            raise
        if seen.hang is not None:
            hang = _hang_error(seen.hang)
            vars(hang)["__notes__"] = getattr(error, "__notes__", [])
            error = hang.with_traceback(error and error.__traceback__)
        return Run(trial, seen, result, error)

    def _call(
        self, seen: Observations, idents: list[int]
    ) -> tuple[comparing.Snapshot | None, BaseException | None]:
        idents.append(threading.get_ident())
        try:
            with StressDevice(seen) as device:
                return result_of(self.program, device), None
        except BaseException as error:
            return None, stacks.trimmed(error)

    def _tear_down(self, seen: Observations, idents: list[int], why: BaseException) -> None:
        """Note on `why` where the run is, end what can be ended, and leave the rest behind."""
        host, self._host = self._host, None
        seen.hang = "was stopped"
        step = seen.step
        threads = dict(zip(["the host"], idents, strict=False))  # none, if it has not begun
        clock = step and step.clock
        if step and isinstance(clock, VirtualTime) and (seat := clock.turns.holder) is not None:
            threads[step.topology.labels[seat.rank]] = seat.member.thread_id or 0
        for note in stacks.by_thread_name(threads):
            outcomes.add_note(why, note)
        if step is not None:
            step.interrupt(Cancelled())
        assert host is not None
        host.close(_UNWIND_SECONDS)
        # A loop that never calls the library would hold the GIL through every later run.
        for ident, stack in zip(threads.values(), stacks.of_threads(threads.values()), strict=True):
            if stack:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(ident), ctypes.py_object(Cancelled)
                )


def result_of(program: Program, device: Any) -> comparing.Snapshot:
    """What the program returns. `sys.exit(0)` counts as returning `None`."""
    try:
        return comparing.snapshot(program(device))
    except SystemExit as exit:
        if exit.code:
            raise
        return comparing.snapshot(None)


def _hang_error(what: str) -> DeadlineExceededError:
    return DeadlineExceededError(
        f"the run {what}. Look for a loop that cannot end, or a wait outside the library, such as "
        "for the program's own lock: only one device runs at a time here. If the program just "
        "needs longer, raise that limit."
    )


def function_of(program: Program) -> Any:
    """The program without its decorators, or the function of a `partial`."""
    return inspect.unwrap(getattr(program, "func", program))


def _home(program: Program) -> str | None:
    """The top folder of the program's package, or its file."""
    top = sys.modules.get(str(getattr(function_of(program), "__module__", "")).partition(".")[0])
    folders = list(getattr(top, "__path__", ()))
    return folders[0] + os.sep if folders else getattr(top, "__file__", None)
