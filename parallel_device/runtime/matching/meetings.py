"""The one place where the members of a collective meet.

A collective blocks, so a group has at most one open meeting, and the group alone is its key.
The last member to arrive holds the meeting: it applies the rule and wakes the others.
"""

from collections import deque
from collections.abc import Callable, Collection, Set
from typing import Any

from device_thread.errors import Cancelled, InvalidArgumentError, MismatchError
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.arrays import SOLO_BYTES
from parallel_device.rules.leaves import size_in_bytes
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import QUIET, Offer, check, compute, same_call
from parallel_device.runtime.failures import diagnosis
from parallel_device.runtime.member import Call, Member
from parallel_device.runtime.step import Wait

__tracebackhide__ = True  # pytest shows the user's call instead


class Meeting(Wait):
    """One collective of one group.

    The step's lock guards the arrivals. Once all have arrived it can no longer be cancelled,
    because members are using each other's buffers, and it belongs to the member who holds it.
    """

    __slots__ = ("calls", "crew", "failed", "group", "jobs", "missing", "offers", "working")

    def __init__(self, group: Group) -> None:
        self.group = group
        self.missing = group.size
        self.calls: list[Any] = [None] * group.size  # a Call for each member that has arrived
        self.offers: list[Any] = [None] * group.size  # and its Offer
        self.jobs: deque[Callable[[], object]] | None = None  # popped by the crew, in one step
        self.crew: Collection[Member] = ()  # those woken early, to help with the jobs
        self.working = 0  # of the crew and the holder; guarded by the step's lock
        self.failed = False

    def awaited(self) -> Collection[int]:
        return [rank for rank, call in zip(self.group.ranks, self.calls, strict=True) if not call]

    def is_hopeless(self, returned: Set[int]) -> bool:
        return bool(returned) and not self.group.positions.keys().isdisjoint(returned)

    def check(self) -> None:
        try:
            same_call([offer for offer in self.offers if offer])
        except DisagreementError as disagreement:
            arrived = [call for call in self.calls if call]
            raise MismatchError(diagnosis.explain_calls(disagreement, arrived)) from None


def meet(call: Call, group: Group, offer: Offer) -> Any:
    """Take part in a collective, and return this member's result."""
    member = call.member
    step = member.step
    if step.relay is not None:
        return step.relay.meet(call, group, offer)
    with step.lock:
        if step.stopped:
            raise Cancelled
        meeting = step.meetings.get(group.key)
        if meeting is None:
            meeting = step.meetings[group.key] = Meeting(group)
        position = group.positions[member.rank]
        meeting.calls[position] = call
        meeting.offers[position] = offer
        meeting.missing -= 1
        is_last = not meeting.missing
        if is_last:
            del step.meetings[group.key]
            for rank in group.ranks:
                step.blocked.pop(rank, None)
        else:
            step.block(member, meeting)
    if is_last:
        _hold(meeting, member)
    else:
        member.park()
        if member in meeting.crew:
            _work(meeting, member)
    return offer.result


def _hold(meeting: Meeting, holder: Member) -> None:
    try:
        holder.step.pace.on_meeting(meeting)
        jobs = QUIET.copy().run(lambda: compute(check(meeting.offers)))
    except DisagreementError as disagreement:
        _condemn(meeting, MismatchError, diagnosis.explain_calls(disagreement, meeting.calls))
    except InvalidArgumentError as error:
        _condemn(meeting, InvalidArgumentError, str(error))
    except BaseException as error:
        holder.fail(error)
        _condemn(meeting, Cancelled)
        holder.step.pace.dismiss(meeting, holder)
        holder.verdict = None
        raise
    else:
        if jobs:
            _recruit(meeting, holder, jobs)
            _work(meeting, holder)
            return
    holder.step.pace.dismiss(meeting, holder)
    if holder.verdict is not None:
        holder.raise_verdict()


def _recruit(meeting: Meeting, holder: Member, jobs: list[Callable[[], object]]) -> None:
    """Wake as many members as there are cores and jobs for, if the jobs are worth it."""
    pace = holder.step.pace
    meeting.jobs = deque(jobs)
    given = (size_in_bytes(leaf) for offer in meeting.offers for leaf in offer.leaves)
    if len(jobs) > 1 and 2 * sum(given) > SOLO_BYTES:
        others = [call.member for call in meeting.calls if call.member is not holder]
        meeting.crew = others[: min(pace.crew_size, len(jobs)) - 1]
    meeting.working = len(meeting.crew) + 1
    for member in meeting.crew:
        pace.unpark(member)


def _work(meeting: Meeting, member: Member) -> None:
    """Run jobs until none is left. The last to finish lets everybody go."""
    try:
        QUIET.copy().run(_drain, meeting)
    except BaseException as error:
        meeting.failed = True
        member.fail(error)
    with member.step.lock:
        meeting.working -= 1
        is_last = not meeting.working
    if is_last:
        if meeting.failed:
            _condemn(meeting, Cancelled)
        member.step.pace.dismiss(meeting, member)
        member.raise_verdict()
    else:
        member.park()


def _drain(meeting: Meeting) -> None:
    while meeting.jobs:
        try:
            job = meeting.jobs.popleft()
        except IndexError:  # another member took the last one
            return
        job()


def _condemn(meeting: Meeting, kind: type[BaseException], *args: str) -> None:
    """Give each member an error of its own to raise, since raising changes an exception."""
    meeting.failed = True
    for call in meeting.calls:
        call.member.verdict = kind(*args)
