"""How the host blocks. It may itself be device code, or a done-callback that must not block."""

import math
import threading
import time
from collections.abc import Callable

from device_thread.errors import Cancelled, FailedPreconditionError
from device_thread.gate import Gate
from parallel_device.runtime.member import Call, this_thread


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


def block(gate: Gate, call: str, seconds: float = math.inf) -> None:
    """Wait at `gate` for up to `seconds`. In device code, a stop of the step ends it."""
    require_may_block(call)
    member = this_thread.member
    if member is None:
        gate.wait(seconds)
        return
    token = member.step.on_stop(gate.open)
    try:
        unwind_if_stopped(call)
        gate.wait(seconds)
    finally:
        member.step.cancellation.try_deregister(token)


class Signal:
    """Wakes any number of waiters to look at their conditions again.

    It needs no lock: a waiter adds its gate before it looks, and each use of the set is one step.
    """

    def __init__(self) -> None:
        self._gates: set[Gate] = set()

    def notify(self) -> None:
        """Call this after any change that a condition may depend on."""
        for gate in self._gates.copy():
            gate.open()

    def wait_until(
        self, condition: Callable[[], object], call: str | None, seconds: float = math.inf
    ) -> bool:
        """Return whether `condition` came true in time. With no `call`, nothing cancels it."""
        gate = Gate()
        deadline = time.monotonic() + seconds
        try:
            self._gates.add(gate)
            while not condition():
                left = deadline - time.monotonic()
                if left <= 0:
                    return False
                if call is None:
                    gate.wait(left)
                else:
                    block(gate, call, left)
            return True
        finally:
            self._gates.discard(gate)
