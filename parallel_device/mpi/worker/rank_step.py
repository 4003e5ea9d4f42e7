"""A step as one rank has it: one member, whose siblings are elsewhere."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from parallel_device.mpi.peers.arrivals import Arrival
from parallel_device.mpi.peers.matcher import PeerMatcher
from parallel_device.mpi.peers.progress import Progress
from parallel_device.mpi.wire.portable import RemoteCall
from parallel_device.mpi.wire.reports import Blocked, OpenCollective, OpenMessage, Report, Verdict
from parallel_device.runtime.clock import Wait
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.matching.mailboxes import Receive
from parallel_device.runtime.matching.matcher import Matcher
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Member, Restriction, Step, StepConfig


class RankStep(Step):
    """It cannot tell a deadlock from a slow sibling. It reports to the host, which can."""

    def __init__(
        self,
        config: StepConfig,
        serial: int,
        progress: Progress,
        on_first_call: Callable[["RankStep"], None],
    ) -> None:
        super().__init__(config, math.inf, None, None)
        self._serial = serial
        self.clock = self._progress = progress
        self._on_first_call = on_first_call
        self.peers: PeerMatcher | None = None  # the same as `matcher`; the device sets it
        self._agreed_elsewhere: Mapping[int, int] = {}  # set before the host's stop
        self.members, self._unfinished = [Member(self, progress.network.rank, None)], 1

    def open_matcher(self) -> Matcher:
        if self.peers is None:
            self.matcher = self.peers = peers = PeerMatcher(self, self._serial, self._progress)
            self.on_stop(lambda: peers.withdraw(self._agreed_elsewhere))
            self._on_first_call(self)
        return self.peers

    def poll(self, operation: Operation[Any]) -> bool:
        if not operation.done:
            self._progress.catch_up()
        return super().poll(operation)

    def dispose(self) -> None:
        super().dispose()
        self.peers = self._followers = None

    def disown(self) -> None:
        """In a forked child of the device, refuse all that would use the parent's MPI."""
        self._followers = None
        for member in self.members:
            member.restriction = Restriction("a forked process")

    @property
    def blocked_in(self) -> Wait | None:
        """The device's wait, if only another rank can end it."""
        return self._blocked.get(self._progress.network.rank)

    @property
    def blocked_call(self) -> CallRecord | None:
        """The call of that wait. It may be kept, whereas the wait would keep its result alive."""
        wait = self.blocked_in
        return None if wait is None else wait.call

    def stop_for_host(self, verdict: Verdict | None, agreed: Mapping[int, int]) -> None:
        """Cancel the device, or have it raise the host's verdict on its wait."""
        self._agreed_elsewhere = agreed
        if self.peers is not None:
            self._progress.catch_up()  # what was sent before a sibling failed still counts
        with self._lock:
            if verdict is not None and (wait := self.blocked_in) is not None:
                self._fail([wait], verdict)
        self.stop()

    def doom(self, limits: Mapping[int, int]) -> None:
        """Note that these groups have had all their collectives, since a member has returned."""
        if (peers := self.peers) is not None:
            with self._progress:
                for count, arrival in peers.collectives.unagreed():
                    if count >= limits.get(arrival.group.fingerprint, math.inf):
                        arrival.is_doomed = True

    def agreed(self) -> dict[int, int]:
        """By group, how many collectives this rank has seen all members come to."""
        series = peers.collectives.series.copy() if (peers := self.peers) else {}
        return {fingerprint: each.agreed for fingerprint, each in series.items()}

    def report(self) -> Report:
        """The state of this rank's calls, as of one moment."""
        peers = self.peers
        if peers is None or not peers.has_begun:
            return Report()
        with self._progress as network:
            messages = peers.messages
            if not self.stopped:
                messages.send_receipts()
            sends = [(to, count, messages.last_sends[to]) for to, count in messages.sent.items()]
            report = Report(dict(network.sent), dict(network.received))
            report.messages_read, report.agreed = dict(messages.read), self.agreed()
            # Keep no operation past this block: once it is done, it holds its result alive.
            unagreed = [
                (count, arrival.call, arrival.group, arrival.header)
                for count, arrival in peers.collectives.unagreed()
            ]
            blocked_call, awaited = _describe(self.blocked_in, peers)
        self._progress.carry_on()
        report.messages_sent = {to: (count, RemoteCall(call)) for to, count, call in sends}
        for count, call, group, header in unagreed:
            remote = RemoteCall(call)
            report.collectives.append(
                OpenCollective(remote, group.fingerprint, count, header.rule, header.label)
            )
            if group is not self.topology.mesh.everyone:
                report.groups[group.fingerprint] = group.ranks, group.context
        if blocked_call is not None:
            # If the device has woken since, the counts will show the host that this is of no use.
            report.blocked = Blocked(RemoteCall(blocked_call), awaited, self._earlier_error())
        return report

    def _earlier_error(self) -> Verdict | None:
        started = [each for member in self.members for each in list(member.started or ())]
        errors = (each.disagreement() for each in started if each.done and type(each) is Arrival)
        return next(filter(None, errors), None)

    def _end_hopeless_waits(self) -> None:
        """That is the host's to do."""


def _describe(
    wait: Wait | None, peers: PeerMatcher
) -> tuple[CallRecord | None, list[int | OpenMessage]]:
    """The call and the operations of a wait, as in `Blocked`. The caller has the network."""
    if wait is None:
        return None, []
    unagreed = [arrival for _, arrival in peers.collectives.unagreed()]
    indices: dict[Operation[Any], int] = {each: index for index, each in enumerate(unagreed)}
    operations: list[int | OpenMessage] = []
    for each in list(wait.operations):
        if each in indices:
            operations.append(indices[each])
        else:
            remedy = None if operations else each.remedy()  # the first is enough
            call, awaited = RemoteCall(each.call), list(each.awaited())
            operations.append(OpenMessage(call, awaited, isinstance(each, Receive), remedy))
    return wait.call, operations
