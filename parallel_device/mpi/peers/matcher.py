"""The matcher of one rank, which pairs its calls with those of the other ranks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from device_thread.errors import Cancelled, MismatchError
from parallel_device.mpi.peers import messages
from parallel_device.mpi.peers.collectives import Collectives
from parallel_device.mpi.peers.messages import Messages
from parallel_device.mpi.peers.network import ROUND
from parallel_device.mpi.peers.progress import Progress
from parallel_device.rules import memory
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.matching.matcher import Matcher
from parallel_device.runtime.matching.meetings import Meetings
from parallel_device.runtime.matching.messages import AnyTag, Message, Tag
from parallel_device.runtime.matching.transport import SHARED_MEMORY
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.waits import Waits

__tracebackhide__ = True  # pytest shows the user's call instead


class PeerMatcher(Matcher):
    """It outlives its step: after a failure, the rank serves the others until all is settled."""

    def __init__(self, step: Waits, serial: int, progress: Progress) -> None:
        self._step = step
        self._serial = serial
        self.progress = progress
        self.collectives = Collectives(step, progress.network)
        self.messages = Messages(step, progress.network)
        self._alone = Meetings(step, SHARED_MEMORY)  # for groups of one
        self.has_begun = False  # whether the network's current step is this one; only ever set

    def meet(self, call: CallRecord, group: Group, offer: Offer) -> Operation[Any]:
        if group.size == 1:
            return self._alone.meet(call, group, offer)
        if not self.has_begun:
            self._begin(call)
        arrival = self.collectives.prepare(call, group, offer)
        with self.progress as network:
            if self._step.stopped:  # so either it is never posted, or `withdraw` finds it
                raise Cancelled
            self.collectives.post(arrival)
            if not call.started:
                self.progress.linger(arrival)
        if call.started or (arrival.done and network.has_requests()):
            self.progress.carry_on()
        return arrival

    def send(self, message: Message) -> Operation[None]:
        if not self.has_begun:
            self._begin(message.call)
        contents = None if message.to == message.source else messages.sealed(message)
        with self.progress as network:
            if self._step.stopped:
                raise Cancelled
            if contents is None:
                return self.messages.send(message)
            send = self.messages.post(message, contents)
        if network.has_requests():
            self.progress.carry_on()
        return send

    def receive(
        self, call: CallRecord, group: Group, source: int | None, tag: Tag | AnyTag, takes: bool
    ) -> Operation[Message]:
        if not self.has_begun:
            self._begin(call)
        if not takes:
            self.progress.catch_up()
        with self.progress as network:
            if self._step.stopped:
                raise Cancelled
            receive = self.messages.receive(call, group, source, tag, takes)
            if takes and not call.started:
                self.progress.linger(receive)
        if call.started or (receive.done and network.has_requests()):
            self.progress.carry_on()
        return receive.then(messages.opened) if takes else receive

    def unread_by(self, rank: int) -> MismatchError | None:
        return self.messages.unread_by(rank)

    def withdraw(self, agreed: Mapping[int, int]) -> None:
        """Once the step has stopped, free the device of collectives that may never be agreed."""
        with self.progress:
            self.collectives.withdraw(agreed)
        self.progress.carry_on()

    def catch_up(self) -> None:
        """Deal with all that has arrived, and tell senders what has been read."""
        self.progress.catch_up()
        with self.progress:
            if not self._step.stopped:  # or else the step may have been settled
                self.messages.send_receipts()
        self.progress.carry_on()

    def depends_on_others(self) -> bool:
        """Whether a sibling that returned now would leave a collective or a message behind."""
        return bool(self.collectives.open_count or self.messages.unconfirmed)

    def close(self) -> None:
        self._alone.close()
        memory.release()  # a host may have many ranks, and each would keep its own

    def forget(self) -> None:
        """As the network's listener, let go of all that never matched."""
        self.messages.close()

    def hear(self, source: int, content: tuple[Any, ...]) -> None:
        """As the network's listener, take in a packet."""
        if content[0] == ROUND:
            self.collectives.hear(content)
        else:
            self.messages.hear(source, content)

    def expects_packets(self) -> bool:
        """Whether a packet could let some call go on. It is also asked without the network."""
        return bool(self.collectives.open_count) or self.messages.awaits_messages()

    def _begin(self, call: CallRecord) -> None:
        """Make this the network's step, once the failed steps before it have been cleared away."""
        while True:
            settled = Operation[None](call)
            settled.under_way = True
            with self.progress as network:
                if self._step.stopped:
                    raise Cancelled
                if not network.unsettled:
                    network.begin(self._serial, self)
                    self.has_begun = True
                    return
                network.on_settled = partial(self._step.complete, [settled])
            self._step.wait(call, (settled,))
