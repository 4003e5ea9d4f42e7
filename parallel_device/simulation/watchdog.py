"""What notices, in real time, a simulated device that does not give up its turn."""

import threading
import time
from collections.abc import Callable
from functools import partial

from device_thread.thread import SHORT_GRACE, is_refused_start
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.step import Step
from parallel_device.simulation.seats import Seat
from parallel_device.simulation.turns import Turns

LOOK_EVERY = 0.05
"""Real seconds between looks. No wake-up depends on it."""

_IDLE = 0.2  # of a core, below which the process is taken to be blocked
_LEAST_PATIENCE = 1.0  # real seconds that a blocked device gets, however short the timeout
_DEBUGGERS = {"bdb", "pdb", "pydevd", "_pydevd_bundle", "debugpy"}


class Watchdog:
    """Watches one step, from the thread that waits for it."""

    def __init__(self, step: Step, turns: Turns, limit: float) -> None:
        self._step = step
        self._turns = turns
        self._limit = limit
        self._looked = self._busy_at = self._spared_at = time.monotonic()
        self._cpu = time.process_time()
        # The real seconds for which each has been seen to run since the stop. It is a sum, because
        # a device that swallows `Cancelled` in a loop takes a new turn each time round.
        self._overstays: dict[Seat, float] = {}
        self._has_acted = False

    def look(self) -> None:
        """Stop the step if its turn is stuck, and if it has stopped, take the turn away."""
        step, seat = self._step, self._turns.holder
        now, cpu = time.monotonic(), time.process_time()
        passed = now - self._looked
        if (seat is not None and seat.runs_elsewhere) or cpu - self._cpu > _IDLE * passed:
            self._busy_at = now
        self._looked, self._cpu = now, cpu
        is_recent = now - self._turns.held_since < min(LOOK_EVERY, self._limit)
        if seat is None or (is_recent and not step.stopped):
            return
        if not step.interrupted and _is_being_debugged(seat):
            self._spared_at = now
            return
        held = now - max(self._turns.held_since, self._spared_at)
        if step.stopped:
            self._overstays[seat] = self._overstays.get(seat, -passed) + passed
            urgent = step.interrupted or self._has_acted
            if urgent:
                self._turns.drop_unstarted()
            grace = min(step.config.grace, self._limit, step.timeout + SHORT_GRACE)
            patience = min(grace, SHORT_GRACE) if urgent else grace
            if self._overstays[seat] >= patience:
                self._has_acted = True  # the grace is the step's, and not each device's in turn
                _sheltered(partial(self._evict, seat))
        elif why := self._complaint(held, min(held, now - self._busy_at)):
            self._has_acted = True
            _sheltered(partial(step.expire, f"{step.topology.labels[seat.rank]} {why}"))

    def _evict(self, seat: Seat) -> None:
        self._step.abandon([seat.member])
        self._turns.leave(seat)

    def _complaint(self, held: float, blocked: float) -> str | None:
        """What is wrong with a device that has had the turn, and been idle, for so many seconds."""
        timeout = self._step.timeout
        if blocked >= min(self._limit, max(timeout, _LEAST_PATIENCE)):
            return (
                f"has been blocked outside the library for {blocked:.1f} real seconds. A simulator "
                "runs one device at a time, so devices must wait for each other through "
                "collectives and messages, and pause with pdev.sleep. For other waits, such as "
                "for another ParallelDevice, raise Simulator(watchdog=...)."
            )
        # A long computation is no fault, unless it would pass the timeout on a real device too.
        if held >= max(self._limit, timeout):
            return (
                f"has run for {held:.1f} real seconds without a library call, under "
                f"timeout={timeout:g} s. If that is meant, raise Simulator(watchdog=...)."
            )
        return None


def _sheltered(action: Callable[[], None]) -> None:
    """Act on another thread, where Ctrl-C cannot land halfway and lose the turn.

    After Ctrl-C here the action is done whole or not at all, and a later look may repeat it.
    """
    thread = threading.Thread(target=action, name="simulator watchdog", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        if not is_refused_start(error):
            raise
        action()
    else:
        thread.join()


def _is_being_debugged(seat: Seat) -> bool:
    frame = stacks.innermost().get(seat.member.thread_id or 0)
    modules = (each.f_globals.get("__name__") for each, _ in stacks.walk(frame))
    return any(str(name).partition(".")[0] in _DEBUGGERS for name in modules)
