"""How the host blocks. It may itself be device code, or a done-callback that must not block."""

import math
import threading
import time
from collections.abc import Callable

from device_thread.errors import Cancelled, FailedPreconditionError
from device_thread.gate import Gate
from parallel_device.runtime.call import Call
from parallel_device.runtime.clock import REAL_CLOCK
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import this_thread


class _Callbacks(threading.local):
    depth = 0  # how many done-callbacks this thread is inside


callbacks = _Callbacks()


def require_may_block(call: str) -> None:
    """Refuse to block in a done-callback, which holds up the very steps that it would wait for."""
    if callbacks.depth:
        raise FailedPreconditionError(
            f"{call} would block inside a done-callback, and no step can begin until the callback "
            "returns. Use submit with room to spare, or hand the work to another thread."
        )


def cancellation_point(call: str) -> None:
    """In device code, raise `Cancelled` if its step has been stopped.

    A simulator counts these and switches devices at them. So a call makes one, before it takes a
    place that a sibling could wait for, and from there on uses `unwind_if_stopped`.
    """
    if this_thread.member is not None:
        with Call(call) as point:
            point.checkpoint()


def unwind_if_stopped(call: str) -> None:
    """As `cancellation_point`, where real time decides how often the caller comes by."""
    member = this_thread.member
    if member is not None and member.step.must_unwind:
        with Call(call):
            raise Cancelled


class Wakeup(Operation[None]):
    """What a `Gate` is to the host, for device code: a stop of its step ends the wait too."""

    call: Call

    def __init__(self, call: str) -> None:
        super().__init__(Call(call))
        self.under_way = True  # the other device goes on by itself

    def open(self) -> None:
        """End the wait, which may not have begun yet."""
        self.call.member.step.complete([self])

    def wait(self, seconds: float = math.inf) -> None:
        """Wait for `open`. The other device runs in real time, so a simulator stands still."""
        with self.call as call:
            call.member.step.wait(call, (self,), seconds, REAL_CLOCK)


def new_gate(call: str) -> Gate | Wakeup:
    """What the calling thread can `block` on, once."""
    return Gate() if this_thread.member is None else Wakeup(call)


def block(gate: Gate | Wakeup, call: str, seconds: float = math.inf) -> None:
    """Wait at `gate` for up to `seconds`."""
    require_may_block(call)
    gate.wait(seconds)


class Signal:
    """Wakes any number of waiters to look at their conditions again.

    It needs no lock: a waiter adds its gate before it looks, and each use of the set is atomic.
    """

    def __init__(self) -> None:
        self._gates: set[Gate | Wakeup] = set()

    def notify(self) -> None:
        """Call this after any change that a condition may depend on."""
        for gate in self._gates.copy():
            gate.open()

    def wait_until(
        self, condition: Callable[[], object], call: str | None, seconds: float = math.inf
    ) -> bool:
        """Return whether `condition` came true in time. With no `call`, nothing cancels it."""
        deadline = time.monotonic() + seconds
        while True:
            gate = Gate() if call is None else new_gate(call)
            try:
                self._gates.add(gate)
                if condition():
                    return True
                left = deadline - time.monotonic()
                if left <= 0:
                    return False
                if call is None:
                    gate.wait(left)
                else:
                    block(gate, call, left)
            finally:
                self._gates.discard(gate)
