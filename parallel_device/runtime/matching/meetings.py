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


class Meetings:
    """The collectives of one step."""

    def __init__(self, step: Waits, transport: Transport) -> None:
        self.step = step
        self.transport = transport
        # By group: how many collectives each member has posted, and by that count the meetings
        # that nobody has begun to compute. Arriving takes no lock: a member writes only its own
        # places, and each use of a dict or a list is atomic.
        self._groups: dict[str, tuple[list[int], dict[int, Meeting]]] = {}
        self.lock = threading.Lock()  # guards every meeting's `has_begun` and `_workers`

    def meet(self, call: CallRecord, group: Group, offer: Offer) -> Operation[Any]:
        """Post one member's side of a collective."""
        slot = group.slots[call.rank]
        counts, open_meetings = self._groups.get(group.key) or self._add(group)
        count = counts[slot]
        counts[slot] = count + 1
        meeting = open_meetings.get(count)
        if meeting is None:
            meeting = open_meetings.setdefault(count, Meeting(self, group, open_meetings, count))
        meeting.offers[slot] = offer
        arrival = meeting.arrivals[slot] = _Arrival(call, meeting)
        if meeting.countdown.pop():
            return arrival
        if call.started and not self.transport.is_eager:
            self.step.hand_out(meeting.arrivals, meeting.work, group.size)
        else:
            meeting.work()  # its device is about to wait, and so has nothing better to do
        return arrival

    def close(self) -> None:
        """Let go of the data of the collectives that never took place."""
        groups, self._groups = self._groups, {}
        for _, open_meetings in list(groups.values()):  # an abandoned device may yet arrive
            while open_meetings:
                _, meeting = open_meetings.popitem()
                meeting.offers = meeting.arrivals = []

    def _add(self, group: Group) -> tuple[list[int], dict[int, "Meeting"]]:
        return self._groups.setdefault(group.key, ([0] * len(group.slots), {}))


class Meeting:
    """One collective of one group.

    The first member to work on it applies the rule, and others may help with a large one. From
    then on a stop frees none of them, because they are using each other's buffers.
    """

    def __init__(
        self, meetings: Meetings, group: Group, home: dict[int, "Meeting"], count: int
    ) -> None:
        self.meetings = meetings
        self.group = group
        self._home, self._count = home, count  # where it is kept until it begins
        size = len(group.slots)
        self.countdown = list(range(size))  # each member pops one, and the last gets 0
        self.arrivals: list[Any] = [None] * size  # by slot, for those who have come
        self.offers: list[Any] = [None] * size
        self.has_begun = False
        self._workers = 0  # members that are inside `work`
        self._jobs: deque[Callable[[], object]] | None = None  # workers pop them atomically
        self._error: Callable[[], BaseException] | None = None  # any worker sets it, unlocked

    def work(self) -> None:
        """Compute it, or help with that. The last worker to finish completes it."""
        meetings = self.meetings
        with meetings.lock:
            if meetings.step.stopped:  # nothing may begin after `is_in_use` has said no
                return
            if not self.has_begun:
                self.has_begun, part = True, self._apply
                del self._home[self._count]
            elif self._jobs and 0 < self._workers < meetings.transport.workers:
                part = self._run_jobs
            else:
                return
            self._workers += 1
        try:
            QUIET.copy().run(part)
        except BaseException:
            self._error = Cancelled  # this device's call fails the step with the real one
            raise
        finally:
            if self._jobs is None or self._is_last_to_leave():
                self._complete()

    def mismatch(self) -> str | None:
        """The text of the error if those who have come so far made different calls."""
        with self.meetings.lock:
            if self.has_begun:  # then its error, if it has one, is that of its operations
                return None
            places = zip(self.arrivals, self.offers, strict=True)
            present = [(arrival, offer) for arrival, offer in places if arrival]
        try:
            same_call([offer for _, offer in present])
        except DisagreementError as disagreement:
            return self._explain(disagreement, [arrival for arrival, _ in present])
        return None

    def _explain(self, disagreement: DisagreementError, arrivals: list["_Arrival"]) -> str:
        calls = [arrival.call for arrival in arrivals]
        return diagnosis.explain_calls(self.meetings.step.topology, disagreement, calls)

    def _apply(self) -> None:
        transport = self.meetings.transport
        try:
            jobs = transport.apply(self.group, self.offers)
        except DisagreementError as disagreement:
            self._error = partial(MismatchError, self._explain(disagreement, self.arrivals))
        except InvalidArgumentError as error:
            self._error = partial(InvalidArgumentError, str(error))
        else:
            if jobs:
                self._jobs = deque(jobs)
                self._call_for_help(min(transport.workers, len(jobs)) - 1)
                self._run_jobs()

    def _is_last_to_leave(self) -> bool:
        with self.meetings.lock:
            self._workers -= 1
            return not self._workers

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
        if self._error is None:
            for slot, arrival in enumerate(arrivals):
                arrival.result = offers[slot].result
        else:
            for arrival in arrivals:
                arrival.error = self._error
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

    match: Meeting

    def awaited(self) -> Collection[int]:
        places = zip(self.match.group.slots, self.match.arrivals, strict=False)
        return [rank for rank, arrival in places if arrival is None]

    def is_hopeless(self, returned: Set[int]) -> bool:
        if not returned or self.match.group.positions.keys().isdisjoint(returned):
            return False
        # Where leftovers are tolerated, a member may return after it has done its part.
        return not returned.isdisjoint(self.awaited())

    def hopes(self, returned: Set[int]) -> Collection[int]:
        positions: Collection[int] = self.match.group.positions
        return positions

    def mismatch(self) -> str | None:
        return self.match.mismatch()

    def is_in_use(self) -> bool:
        with self.match.meetings.lock:
            return self.match.has_begun and not self.under_way
