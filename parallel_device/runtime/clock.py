"""How time passes for the devices of a step."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

from device_thread.gate import WOKEN_AT_ONCE, Gate
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation


@dataclass(slots=True, eq=False)
class Wait:
    """One stay of one device in `call`, until any of `operations` is done."""

    call: CallRecord
    operations: Collection[Operation[Any]]
    clock: "Clock"
    gate: Gate  # the device's own, for as long as the step lasts
    # Set before a wake-up:
    cause: Operation[Any] | None = None  # the one that is done or has work, unless it is a stop
    error: Callable[[], BaseException] | None = None  # of a deadlock
    # Under the step's lock, the `hopes` of an operation. `None` until a sibling's return asks.
    hopes: Collection[int] | None = None
    has_timed_out: bool = False  # under a crowded clock's lock


class Clock:
    """This one is the real clock, on which a device that waits blocks its thread."""

    def now(self, rank: int | None) -> float:
        """A device's time in seconds, or for `None` the latest time that any has reached."""
        return time.perf_counter()  # on Windows, `monotonic` may tick only every 16 ms

    def read(self, rank: int) -> float:
        """`now`, when device code itself asks."""
        return self.now(rank)

    def park(self, wait: Wait, seconds: float) -> bool:
        """Block the calling device until `wake`, which may have come. False if time ran out."""
        if seconds < math.inf:
            return wait.gate.wait(seconds)
        wait.gate.park()
        return True

    def wake(self, wait: Wait) -> None:
        """End a `park`. Under the step's lock."""
        wait.gate.open()

    def give_way(self, rank: int, sought: Hashable) -> None:
        """Let the others run, because the calling device has polled for something in vain."""
        time.sleep(0)  # lets go of the GIL

    def spend(self, rank: int, seconds: float, flops: float, nbytes: float) -> None:
        """Charge the calling device for declared computation. Real work takes its own time."""

    def measure_with(self, rank: int, cpu_time: Callable[[], float]) -> None:
        """The calling device's code runs in another process, whose CPU time is what counts."""

    def stop(self) -> None:
        """Cut short all that is due later. Under the step's lock, and perhaps more than once."""


class CrowdedClock(Clock):
    """The real clock of a step with many threads. A few are woken, and each wakes another."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards both fields below
        self._waking: set[Wait] = set()  # their gates are open, and they have yet to run
        self._next: OrderedDict[Wait, None] = OrderedDict()

    def park(self, wait: Wait, seconds: float) -> bool:
        is_woken = super().park(wait, seconds)
        with self._lock:
            if not is_woken:
                wait.has_timed_out = True
                self._next.pop(wait, None)
            self._waking.discard(wait)
            if self._next and len(self._waking) < WOKEN_AT_ONCE:
                self._open(self._next.popitem(last=False)[0])
        return is_woken

    def wake(self, wait: Wait) -> None:
        with self._lock:
            if wait.has_timed_out:  # its device is leaving, and would wake no other
                wait.gate.open()
            elif wait in self._waking or len(self._waking) < WOKEN_AT_ONCE:
                self._open(wait)
            else:
                self._next[wait] = None

    def _open(self, wait: Wait) -> None:
        self._waking.add(wait)
        wait.gate.open()


REAL_CLOCK = Clock()
