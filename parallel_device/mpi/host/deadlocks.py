"""Finding deadlocks in the ranks' reports, by acting their waits out in a step of the host's own.

So the verdict and its words are those of threads. Reports are of different moments, and may be out
of date. But only a packet can wake a blocked rank, and between two ranks packets keep their order.
If all are blocked and each has received what the others say they sent, none can ever wake.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

from device_thread.errors import MismatchError
from device_thread.gate import Gate
from parallel_device.mpi.wire.reports import OpenMessage, Report, Verdict
from parallel_device.rules.arrays import Jobs
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Offer
from parallel_device.rules.topology import Topology
from parallel_device.runtime.clock import Wait
from parallel_device.runtime.failures import diagnosis
from parallel_device.runtime.matching.meetings import Meetings
from parallel_device.runtime.matching.transport import Transport
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.waits import Waits


def unread_error(
    topology: Topology, waiting: Mapping[int, Report], returned: Mapping[int, Report]
) -> MismatchError | None:
    """The error for messages that were still on their way when their recipient returned."""
    for sender, report in [*waiting.items(), *returned.items()]:
        for to, (count, last) in report.messages_sent.items():
            if to in returned and (unread := count - returned[to].messages_read.get(sender, 0)) > 0:
                return MismatchError(diagnosis.explain_unread(topology, to, [last] * unread))
    return None


class Reenactment(Waits):
    """The step as the ranks have reported it. One thread has it."""

    def __init__(
        self, step: Waits, waiting: Mapping[int, Report], returned: Mapping[int, Report]
    ) -> None:
        topology = step.topology
        super().__init__(topology)
        self.members = step.members
        self.returned = set(returned)
        self._unfinished = topology.size - len(returned)
        self._waiting = waiting
        self._reports = {**waiting, **returned}
        self._started: dict[int, list[Operation[Any]]] = {}
        self._meetings = Meetings(self, _Nowhere())
        self._groups = {topology.mesh.everyone.fingerprint: topology.mesh.everyone}
        self._agreed: defaultdict[int, int] = defaultdict(int)  # by group, as far as anybody knows
        for report in self._reports.values():
            for group, count in report.agreed.items():
                self._agreed[group] = max(self._agreed[group], count)
        for rank, report in waiting.items():
            self._started[rank] = self._post_collectives(report)

    def verdicts(self) -> dict[int, Verdict]:
        """The error of each rank whose wait can never end."""
        senders: defaultdict[int, set[int]] = defaultdict(set)  # by recipient, of packets in flight
        for sender, report in self._reports.items():
            for to, count in report.packets_sent.items():
                recipient = self._waiting.get(to)
                if recipient is not None and count > recipient.packets_received.get(sender, 0):
                    senders[to].add(sender)
        waits = []
        for rank, report in self._waiting.items():
            if (wait := self._wait_of(rank, report)) is None:
                continue
            is_hopeless = all(each.is_hopeless(self.returned) for each in wait.operations)
            if not senders[rank] or (is_hopeless and not senders[rank] & self.returned):
                waits.append(wait)
                self._parked[rank] = self._blocked[rank] = wait
        self._end_hopeless_waits()
        return {wait.call.rank: wait.error for wait in waits if wait.error is not None}

    def limits(self, rank: int) -> dict[int, int]:
        """For each of a rank's groups that a member has left, the first call's number to fail."""
        posted = zip(self._waiting[rank].collectives, self._started[rank], strict=False)
        return {
            collective.group: self._agreed[collective.group]
            for collective, operation in posted
            if operation.is_hopeless(self.returned)
        }

    def close(self) -> None:
        """Break the cycles."""
        self._meetings.close()
        del self._meetings

    def _post_collectives(self, report: Report) -> list[Operation[Any]]:
        posted: list[Operation[Any]] = []
        for call, fingerprint, number, rule, label in report.collectives:
            if fingerprint not in self._groups:
                ranks, context = report.groups[fingerprint]
                self._groups[fingerprint] = Group(list(ranks), context)
            if number < self._agreed[fingerprint]:
                posted.append(Operation(call))
                posted[-1].done = True  # or it soon will be
            else:
                offer = Offer(rule, label, [], None)
                posted.append(self._meetings.meet(call, self._groups[fingerprint], offer))
        return posted

    def _wait_of(self, rank: int, report: Report) -> Wait | None:
        if report.blocked is None:
            return None
        call, described, _ = report.blocked
        posted = self._started[rank]
        operations = [posted[x] if isinstance(x, int) else _Message(x) for x in described]
        if any(operation.done for operation in operations):
            return None
        return Wait(call, operations, self.clock, Gate())

    def _started_by(self, rank: int) -> Iterable[Operation[Any]]:
        blocked = self._waiting[rank].blocked
        if blocked is not None and blocked.earlier_error is not None:
            failed = Operation[None](blocked.call)
            failed.error = blocked.earlier_error
            yield failed
        yield from self._started[rank]


class _Nowhere(Transport):
    is_eager = True

    def apply(self, group: Group, offers: Sequence[Offer]) -> Jobs:
        return []


class _Message(Operation[None]):
    """It gives the answers that the rank's own operation gave."""

    def __init__(self, reported: OpenMessage) -> None:
        super().__init__(reported.call)
        self._reported = reported

    def awaited(self) -> Collection[int]:
        return self._reported.awaited

    def is_hopeless(self, returned: Set[int]) -> bool:
        sources = set(self._reported.awaited) - {self.call.rank}
        return self._reported.is_receive and returned >= sources

    def remedy(self) -> str | None:
        return self._reported.remedy
