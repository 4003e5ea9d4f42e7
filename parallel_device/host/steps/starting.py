"""How a `start_execute` waits while an earlier one has not been joined."""

from collections.abc import Collection, Set

from device_thread.gate import Gate
from device_thread.handshake import Waiter
from parallel_device.host.steps import waiting
from parallel_device.host.steps.futures import StepFuture
from parallel_device.runtime.member import Call, Member, this_thread
from parallel_device.runtime.step import Wait


def waiter_behind(call: str, unjoined: StepFuture) -> Waiter:
    """What the calling thread blocks on until `unjoined` has been joined."""
    member, starter = this_thread.member, unjoined.step.enclosing
    if member and starter and starter.step.config is member.step.config:
        return _SiblingsJoin(call, member, starter.rank)
    return _Join(call)


class _Join:
    """A join that may come at any time, for all that we know."""

    def __init__(self, call: str) -> None:
        self._call = call
        self._gate = Gate()

    def wait(self) -> None:
        waiting.block(self._gate, self._call)

    def open(self) -> None:
        self._gate.open()


class _SiblingsJoin(Wait):
    """A join that a sibling owes. The step must know, to see deadlocks and to pass the turn on."""

    remedy = (
        "A device takes one start_execute at a time, until its join. Join before you wait for a "
        "sibling or return, or use submit, which queues any number of steps."
    )

    def __init__(self, call: str, member: Member, starter: int) -> None:
        self._call = call
        self._member = member
        self._starter = starter
        self._joined = False  # guarded by the step's lock

    def wait(self) -> None:
        member = self._member
        waiting.require_may_block(self._call)
        with Call(self._call) as call:
            call.record()
            with member.step.lock:
                if self._joined:
                    return
                member.step.block(member, self)
            member.park()

    def open(self) -> None:
        step, rank = self._member.step, self._member.rank
        with step.lock:
            self._joined = True
            if step.blocked.get(rank) is self:
                step.release(rank)

    def awaited(self) -> Collection[int]:
        return [self._starter]

    def is_hopeless(self, returned: Set[int]) -> bool:
        return False  # any sibling that still runs may make the join
