"""The one place where the members of a collective meet.

Each member counts its collectives in each group, and those with the same count belong together.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Set
from functools import partial
from typing import Any

from device_thread.errors import Cancelled, InvalidArgumentError, MismatchError
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.arrays import SOLO_BYTES
from parallel_device.rules.leaves import size_in_bytes
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import QUIET, Offer, same_call
from parallel_device.runtime.failures import diagnosis
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.matching.transport import Transport
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.waits import Waits

__tracebackhide__ = True  # pytest shows the user's call instead

_Key = tuple[int, str, int]
"""A context, a group and a sequence number."""


class Meetings:
    """The collectives of one step."""

    def __init__(self, step: Waits, transport: Transport) -> None:
        self.step = step
        self.transport = transport
        self.lock = threading.Lock()  # guards the fields below, and those of every meeting
        self.open: dict[_Key, Meeting] = {}  # until somebody begins to compute them
        self._counts: dict[tuple[int, str], list[int]] = {}  # each member's calls in a group

    def meet(self, call: CallRecord, group: Group, offer: Offer) -> Operation[Any]:
        """Post one member's side of a collective."""
        position = group.positions[call.rank]
        with self.lock:
            counts = self._counts.get((group.context, group.key))
            if counts is None:
                counts = self._counts[group.context, group.key] = [0] * group.size
            key = group.context, group.key, counts[position]
            counts[position] += 1
            meeting = self.open.get(key)
            if meeting is None:
                meeting = self.open[key] = Meeting(self, key, group)
            arrival = meeting.arrivals[position] = _Arrival(call, meeting)
            meeting.offers[position] = offer
            meeting.missing -= 1
            if meeting.missing:
                return arrival
        if call.started and not self.transport.is_eager:
            self.step.hand_out(meeting.arrivals, meeting.work, group.size)
        else:
            meeting.work()  # its device is about to wait, and so has nothing better to do
        return arrival

    def close(self) -> None:
        """Let go of the data of the collectives that never took place."""
        with self.lock:
            left, self.open = self.open, {}
        for meeting in left.values():
            meeting.offers = meeting.arrivals = []


class Meeting:
    """One collective of one group.

    The first member to `work` on it applies the rule, and others may help with a large one. From
    then on a stop frees none of them, because they are using each other's buffers.
    """

    def __init__(self, meetings: Meetings, key: _Key, group: Group) -> None:
        self.meetings = meetings
        self.key = key
        self.group = group
        self.missing = group.size
        self.arrivals: list[Any] = [None] * group.size  # by position, for those who have come
        self.offers: list[Any] = [None] * group.size
        self.has_begun = False
        self._workers = 0  # members that are inside `work`
        self._jobs: deque[Callable[[], object]] | None = None  # workers pop them atomically
        self._error: Callable[[], BaseException] | None = None  # any worker sets it, unlocked

    def work(self) -> None:
        """Compute it, or help with that. The last worker to finish completes it."""
        meetings = self.meetings
        with meetings.lock:
            is_first = not self.has_begun
            can_help = self._jobs and 0 < self._workers < meetings.transport.workers
            # Checked under the lock, so that nothing begins after `is_in_use` has said no.
            if meetings.step.stopped or not (is_first or can_help):
                return
            if is_first:
                del meetings.open[self.key]
            self.has_begun = True
            self._workers += 1
        try:
            QUIET.copy().run(self._apply if is_first else self._run_jobs)
        except BaseException:
            self._error = Cancelled  # this device's call fails the step with the real one
            raise
        finally:
            with meetings.lock:
                self._workers -= 1
                is_last = not self._workers
            if is_last:
                self._complete()

    def explain(self, disagreement: DisagreementError) -> str:
        """The text of the error for members that disagree."""
        calls = [arrival.call for arrival in self.arrivals if arrival]
        return diagnosis.explain_calls(self.meetings.step.topology, disagreement, calls)

    def _apply(self) -> None:
        transport = self.meetings.transport
        try:
            jobs = transport.apply(self.group, self.offers)
        except DisagreementError as disagreement:
            self._error = partial(MismatchError, self.explain(disagreement))
        except InvalidArgumentError as error:
            self._error = partial(InvalidArgumentError, str(error))
        else:
            if jobs:
                self._jobs = deque(jobs)
                self._call_for_help(min(transport.workers, len(jobs)) - 1)
                self._run_jobs()

    def _call_for_help(self, helpers: int) -> None:
        given = (size_in_bytes(leaf) for offer in self.offers for leaf in offer.leaves)
        if helpers and 2 * sum(given) > SOLO_BYTES:
            self.meetings.step.hand_out(self.arrivals, self.work, helpers)

    def _run_jobs(self) -> None:
        while self._jobs:
            try:
                job = self._jobs.popleft()
            except IndexError:  # another worker took the last one
                return
            if self.meetings.step.stopped:  # the buffers must be let go before the step ends
                self._error = Cancelled
                return
            job()

    def _complete(self) -> None:
        offers, arrivals = self.offers, self.arrivals
        # A member that is slow to wake must not keep everybody's data alive.
        self.offers, self.arrivals, self._jobs = [], [], None
        for position, arrival in enumerate(arrivals):
            arrival.error = self._error
            arrival.result = None if self._error else offers[position].result
        try:
            is_there = self.meetings.transport.deliver(self.group, offers, arrivals)
        except BaseException:
            for arrival in arrivals:
                arrival.error = Cancelled
            self.meetings.step.complete(arrivals)
            raise
        del offers
        if is_there:
            self.meetings.step.complete(arrivals)


class _Arrival(Operation[Any]):
    """One member's operation in a meeting."""

    def __init__(self, call: CallRecord, meeting: Meeting) -> None:
        Operation.__init__(self, call)
        self._meeting = meeting

    def match(self) -> Meeting:
        return self._meeting

    def awaited(self) -> Collection[int]:
        places = zip(self._meeting.group.ranks, self._meeting.arrivals, strict=False)
        return [rank for rank, arrival in places if arrival is None]

    def is_hopeless(self, returned: Set[int]) -> bool:
        # A member that has arrived cannot return before the meeting is done.
        return bool(returned) and not self._meeting.group.positions.keys().isdisjoint(returned)

    def mismatch(self) -> str | None:
        with self._meeting.meetings.lock:  # members that still run may be arriving
            if self._meeting.has_begun:  # then its error, if it has one, is the operation's
                return None
            try:
                same_call([offer for offer in self._meeting.offers if offer])
            except DisagreementError as disagreement:
                return self._meeting.explain(disagreement)
        return None

    def is_in_use(self) -> bool:
        with self._meeting.meetings.lock:
            return self._meeting.has_begun and not self.under_way
