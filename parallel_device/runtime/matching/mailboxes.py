"""Messages between the devices of one step.

A message goes to the oldest receive that fits it, and a receive takes the oldest message that fits.
Both are filed by tag and by sender, so the cost of a match does not grow with the queues.

Where messages take time, a receive from any source takes the one that arrives first. So it waits
while they are on their way, and they wait for it, lest a younger receive take one that it should.
"""

import itertools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Set
from operator import attrgetter
from typing import Any, TypeAlias

from device_thread.errors import MismatchError
from parallel_device.rules.mesh import Group
from parallel_device.runtime.failures import diagnosis
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.matching.buffers import Buffer
from parallel_device.runtime.matching.messages import ANY_TAG, AnyTag, Message, Tag
from parallel_device.runtime.matching.transport import Transport
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.waits import Waits

__tracebackhide__ = True  # pytest shows the user's call instead

_Topic: TypeAlias = tuple[int, Tag | AnyTag]
"""A context and a tag."""
_number, _place = attrgetter("number"), attrgetter("place")
_FEW = 8  # in a larger group, those who wait for any source share one line of a deadlock's table


class Mailboxes:
    """All messages and receives of one step that have yet to match."""

    def __init__(self, step: Waits, transport: Transport) -> None:
        self._step = step
        self._transport = transport
        self._lock = threading.Lock()  # guards the fields below, and all that they hold
        self._numbers = itertools.count()
        self._inboxes: defaultdict[int, _Inbox] = defaultdict(_Inbox)  # by recipient
        self._buffers: defaultdict[int, Buffer] = defaultdict(Buffer)  # by sender

    def send(self, message: Message) -> Operation[None]:
        """Post a message. The send is done once it is received, or fits the sender's buffer."""
        send = Send(message.call, self)
        self._transport.dispatch(message)
        with self._lock:
            if message.to in self._step.returned:
                unread = diagnosis.explain_unread(self._step.topology, message.to, [message.call])
                if not self._step.tolerates(unread):
                    raise MismatchError(unread)
            receive = self._file(message)
            is_read = receive is not None and receive.takes
            fits = is_read or self._buffers[message.source].add(message, send, self._transport)
            done: list[Operation[Any]] = [send] if fits else []
            if message.is_on_its_way and not fits:
                inbox = self._inboxes[message.to]
                done += self._promise(inbox, [message] if inbox.oldest_receive(message) else [])
        self._deliver(message, receive, done)
        if message.is_on_its_way and not is_read:
            self._step.expect(message.to, message.number)
        return send

    def arrive(self, message: Message) -> None:
        """A message is no longer on its way. Those between two ranks must arrive in order."""
        with self._lock:
            inbox, message.is_on_its_way = self._inboxes[message.to], False
            self._give_place(message)
        while True:  # it is shown to probes until a receive takes it
            with self._lock:
                receive = inbox.pop_receive(message) if inbox.holds(message) else None
                if receive is None:
                    break
                done = self._take(inbox, message, receive)
            self._deliver(message, receive, done)
        self._step.stop_expecting(message.to, message.number)

    def receive(
        self, call: CallRecord, group: Group, source: int | None, tag: Tag | AnyTag, takes: bool
    ) -> Operation[Message]:
        """Post a receive from the rank `source`, or any of `group`. A probe `takes` nothing."""
        receive = Receive(call, self, group, source, tag, takes)
        with self._lock:
            inbox = self._inboxes[call.rank]
            if tag is ANY_TAG:
                inbox.expect_any_tag()
            message = inbox.find_message(receive)
            if message is not None and not (
                message.is_on_its_way and inbox.oldest_receive(message)
            ):
                done = self._take(inbox, message, receive)
            else:
                message, receive.number = None, next(self._numbers)
                inbox.add_receive(receive)
                done = self._promise(inbox, inbox.heads(receive)) if receive.wants_first else []
        if message is not None:
            self._deliver(message, receive, done)
        elif done:
            self._step.complete(done)
        return receive

    def withdraw(self, receive: "Receive") -> bool:
        """Take a receive back, unless it has matched."""
        with self._lock:
            return self._inboxes[receive.call.rank].remove_receive(receive)

    def candidates(self, receive: "Receive") -> list[Message]:
        """Each sender's oldest message that fits a receive which is not posted. See `give`."""
        with self._lock:
            return list(self._inbox_for(receive).heads(receive))

    def has_candidate(self, receive: "Receive") -> bool:
        """Whether any message fits it."""
        with self._lock:
            return any(self._inbox_for(receive).heads(receive))

    def give(self, receive: "Receive", message: Message) -> None:
        """Complete a receive with one of its candidates."""
        with self._lock:
            done = self._take(self._inboxes[message.to], message, receive)
        self._deliver(message, receive, done)

    def recipients(self, sender: int) -> set[int]:
        """The ranks that have yet to read something from `sender`."""
        with self._lock:
            inboxes = self._inboxes.items()
            return {to for to, box in inboxes if any(sender in s for s in box.messages.values())}

    def unread_by(self, rank: int) -> MismatchError | None:
        """The error for the messages that `rank` left behind when it returned, if it left any."""
        if sends := [message.call for message in self._unread(rank)]:
            return MismatchError(diagnosis.explain_unread(self._step.topology, rank, sends))
        return None

    def explain_unfit(self, rank: int) -> str | None:
        """Say what a device that waits for a message in vain has been sent instead, if anything."""
        sends = [message.call for message in self._unread(rank)]
        return diagnosis.explain_unfit(self._step.topology, rank, sends) if sends else None

    def close(self) -> None:
        """Let go of all that never matched."""
        with self._lock:
            self._inboxes.clear()
            self._buffers.clear()

    def _inbox_for(self, receive: "Receive") -> "_Inbox":
        inbox = self._inboxes[receive.call.rank]
        if receive.topic[1] is ANY_TAG:
            inbox.expect_any_tag()
        return inbox

    def _file(self, message: Message) -> "Receive | None":
        """Under the lock: find the message's receive, and keep it unless that takes it."""
        inbox = self._inboxes[message.to]
        message.number = next(self._numbers)
        receive = inbox.pop_receive(message) if inbox.receives else None
        if receive is None or not receive.takes:
            if not message.is_on_its_way or (receive and receive.source is None):
                message.place = message.number
            inbox.add_message(message)
        return receive

    def _take(self, inbox: "_Inbox", message: Message, receive: "Receive") -> list[Operation[Any]]:
        """Under the lock: give a receive a filed message, and return the sends that this ends."""
        if not receive.takes:
            if receive.source is None:  # the next `recv` must take what this probe has seen
                self._give_place(message)
            return []
        inbox.remove_message(message)
        if message in inbox.promised:
            inbox.promised.remove(message)
            return []
        return self._make_room(message)

    def _give_place(self, message: Message) -> None:
        if message.place is None:
            message.place = next(self._numbers)

    def _promise(self, inbox: "_Inbox", messages: Iterable[Message]) -> list[Operation[Any]]:
        """Under the lock: let one of these leave its sender's buffer, if a receive is free for it.

        Which message a receive from any source gets is still open, but it has room for one.
        """
        waiting = [m for m in messages if m not in inbox.promised and not m.is_synchronous]
        if not waiting or len(inbox.promised) >= inbox.wanting_first:
            return []
        inbox.promised.add(first := min(waiting, key=_number))
        return self._make_room(first)

    def _make_room(self, message: Message) -> list[Operation[None]]:
        """Under the lock: free the sender's buffer of a message that has been read."""
        return self._buffers[message.source].remove(message, self._transport)

    def _deliver(
        self, message: Message, receive: "Receive | None", done: list[Operation[Any]]
    ) -> None:
        """Hand the message over if it has a receive, and complete what is done."""
        if receive is not None:
            receive.result = message
            if self._transport.deliver_message(message, receive, receive.takes):
                done.append(receive)
        if done:
            self._step.complete(done)

    def _unread(self, rank: int) -> list[Message]:
        with self._lock:
            return self._inboxes[rank].unread() if rank in self._inboxes else []


class Send(Operation[None]):
    """It is never hopeless. Its recipient's return is reported as leaving a message unread."""

    def __init__(self, call: CallRecord, mailboxes: Mailboxes) -> None:
        Operation.__init__(self, call)
        self._mailboxes = mailboxes

    def awaited(self) -> Collection[int]:
        return self._mailboxes.recipients(self.call.rank) - {self.call.rank}

    def remedy(self) -> str:
        return self.call.advice.send_waits.format(
            megabytes=Transport.buffer_bytes >> 20, messages=Transport.buffer_messages
        )


class Receive(Operation[Message]):
    """A `recv` or a `probe`."""

    can_cancel = True

    def __init__(
        self,
        call: CallRecord,
        mailboxes: Mailboxes,
        group: Group,
        source: int | None,
        tag: Tag | AnyTag,
        takes: bool,
    ) -> None:
        Operation.__init__(self, call)
        self._mailboxes = mailboxes
        self._group = group
        self.topic: _Topic = group.context, tag
        self.source = source
        self.sources: Collection[int] = group.positions if source is None else (source,)
        self.takes = takes
        self.wants_first = takes and source is None  # the first to arrive
        self.number = 0  # its place among those that found no message

    def cancel(self) -> bool:
        return self._mailboxes.withdraw(self)

    def awaited(self) -> Collection[int]:
        if len(self.sources) > _FEW:
            return self.sources
        return [source for source in self.sources if source != self.call.rank]

    def party(self) -> Hashable:
        return self._group.key if len(self.sources) > _FEW else self

    def is_hopeless(self, returned: Set[int]) -> bool:
        return not self.hopes(returned)

    def hopes(self, returned: Set[int]) -> Collection[int]:
        rank, source, group = self.call.rank, self.source, self._group
        if source is not None:
            return () if source == rank or source in returned else (source,)
        # The next one round the group, so that receivers do not all hope for the same.
        ranks, slot = group.running, group.slots[rank]
        for other in range(slot + 1 - len(ranks), slot):
            if ranks[other] not in returned:
                return (ranks[other],)
        return ()

    def remedy(self) -> str | None:
        return self._mailboxes.explain_unfit(self.call.rank)


class _Inbox:
    """What waits at one device. Each queue is an ordered set, oldest first, and none is empty."""

    def __init__(self) -> None:
        self.messages: dict[_Topic, dict[int, OrderedDict[Message, None]]] = {}  # then by sender
        # By topic and sender, which is `None` for any.
        self.receives: dict[tuple[_Topic, int | None], OrderedDict[Receive, None]] = {}
        # Once a receive has asked for ANY_TAG, a message is filed under that as well as its own.
        self._also: tuple[AnyTag, ...] = ()
        self.wanting_first = 0  # how many of the receives do
        self.promised: set[Message] = set()  # those that have left their buffers early

    def add_message(self, message: Message) -> None:
        for tag in message.tag, *self._also:
            senders = self.messages.setdefault((message.context, tag), {})
            senders.setdefault(message.source, OrderedDict())[message] = None

    def remove_message(self, message: Message) -> None:
        for tag in message.tag, *self._also:
            senders = self.messages[message.context, tag]
            del senders[message.source][message]
            if not senders[message.source]:
                del senders[message.source]
                if not senders:
                    del self.messages[message.context, tag]

    def expect_any_tag(self) -> None:
        if not self._also:
            self._also = (ANY_TAG,)
            for message in sorted(self.unread(), key=_number):
                self.add_message(message)

    def find_message(self, receive: Receive) -> Message | None:
        senders = self.messages.get(receive.topic)
        if senders is None:
            return None
        if receive.source is not None:
            return next(iter(senders.get(receive.source, ())), None)
        heads = list(self.heads(receive))
        if placed := [head for head in heads if head.place is not None]:
            return min(placed, key=_place)
        return None if receive.wants_first else min(heads, key=_number, default=None)

    def heads(self, receive: Receive) -> Iterator[Message]:
        """Each sender's oldest message that fits a receive."""
        senders = self.messages.get(receive.topic, {})
        fewer, more = sorted((senders, receive.sources), key=len)
        return (next(iter(senders[source])) for source in fewer if source in more)

    def holds(self, message: Message) -> bool:
        senders = self.messages.get((message.context, message.tag), {})
        return message in senders.get(message.source, ())

    def unread(self) -> list[Message]:
        filed = (senders for (_, tag), senders in self.messages.items() if tag is not ANY_TAG)
        return [message for senders in filed for queue in senders.values() for message in queue]

    def add_receive(self, receive: Receive) -> None:
        self.receives.setdefault((receive.topic, receive.source), OrderedDict())[receive] = None
        self.wanting_first += receive.wants_first

    def remove_receive(self, receive: Receive) -> bool:
        key = receive.topic, receive.source
        if receive not in self.receives.get(key, ()):
            return False
        del self.receives[key][receive]
        self.wanting_first -= receive.wants_first
        if not self.receives[key]:
            del self.receives[key]
        return True

    def pop_receive(self, message: Message) -> Receive | None:
        receive = self.oldest_receive(message)
        if receive is None:
            return None
        # One on its way is no sure match for any source, nor behind another that is held back.
        if message.is_on_its_way and (receive.wants_first or self.find_message(receive)):
            return None
        self.remove_receive(receive)
        return receive

    def oldest_receive(self, message: Message) -> Receive | None:
        oldest = None
        for tag in message.tag, *self._also:
            for source in message.source, None:
                for receive in self.receives.get(((message.context, tag), source), ()):
                    if message.source in receive.sources:
                        if oldest is None or receive.number < oldest.number:
                            oldest = receive
                        break
        return oldest
