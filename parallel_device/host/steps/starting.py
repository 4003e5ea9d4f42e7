"""How a `start_execute` waits while an earlier one has not been joined."""

import math
from collections.abc import Collection

from device_thread.handshake import Waiter
from parallel_device.host.steps import waiting
from parallel_device.host.steps.futures import StepFuture
from parallel_device.runtime.step import this_thread


def waiter_behind(call: str, unjoined: StepFuture) -> Waiter:
    """What the calling thread blocks on until `unjoined` has been joined."""
    member, starter = this_thread.member, unjoined.step.enclosing
    if member and starter and starter.step.config is member.step.config:
        return _SiblingsJoin(call, starter.rank)
    return _Join(call)


class _Join:
    """A join that may come at any time, for all that we know."""

    def __init__(self, call: str) -> None:
        self._call = call
        self._gate = waiting.new_gate(call)

    def wait(self) -> None:
        waiting.block(self._gate, self._call)

    def open(self) -> None:
        self._gate.open()


class _SiblingsJoin(waiting.Wakeup):
    """A join that a sibling owes. The step must know of the wait, to see deadlocks.

    It is never hopeless, because any sibling that still runs may make the join.
    """

    def __init__(self, call: str, starter: int) -> None:
        super().__init__(call)
        self.under_way = False
        self._starter = starter

    def wait(self, seconds: float = math.inf) -> None:
        waiting.require_may_block(self.call.name)
        with self.call as call:
            call.record()
            call.member.step.wait(call, (self,), seconds)

    def awaited(self) -> Collection[int]:
        return [self._starter]

    def remedy(self) -> str:
        return (
            "A device takes one start_execute at a time, until its join. Join before you wait for "
            "a sibling or return, or use submit, which queues any number of steps."
        )
