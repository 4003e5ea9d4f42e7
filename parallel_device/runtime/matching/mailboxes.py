"""Messages between the devices of one step."""

import itertools
from collections import Counter, deque
from collections.abc import Collection, Set
from dataclasses import dataclass
from typing import Any, TypeAlias

from device_thread.errors import Cancelled, MismatchError
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.member import Call
from parallel_device.runtime.step import Step, Wait

Tag: TypeAlias = int | str

__tracebackhide__ = True  # pytest shows the user's call instead


@dataclass(slots=True, eq=False)
class Message:
    """A value that the library owns, on its way between two ranks."""

    call: Call
    source: int
    to: int
    tag: Tag
    value: Any
    nbytes: int
    number: int = 0  # its place among all messages of the step


@dataclass(slots=True, eq=False)
class Receive(Wait):
    """A `recv` that found no message."""

    rank: int
    sources: Collection[int]
    tag: Tag
    message: Message | None = None  # set by the sender who ends the wait

    def awaited(self) -> Collection[int]:
        return [source for source in self.sources if source != self.rank]

    def is_hopeless(self, returned: Set[int]) -> bool:
        return all(source == self.rank or source in returned for source in self.sources)


@dataclass(slots=True, eq=False)
class Room(Wait):
    """A `send` whose sender has too much in flight."""

    rank: int
    mailboxes: "Mailboxes"

    def awaited(self) -> Collection[int]:
        return self.mailboxes.recipients(self.rank) - {self.rank}

    def is_hopeless(self, returned: Set[int]) -> bool:
        return False  # a recipient that returns has left a message unread, which says more


class Mailboxes:
    """All messages in flight. Guarded by the step's lock."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._numbers = itertools.count()
        # By recipient and tag, then by sender. No queue is ever empty.
        self._queues: dict[int, dict[Tag, dict[int, deque[Message]]]] = {}
        self._bytes: Counter[int] = Counter()  # in flight, by sender
        self._count: Counter[int] = Counter()

    def put(self, message: Message) -> None:
        """Queue a message."""
        message.number = next(self._numbers)
        senders = self._queues.setdefault(message.to, {}).setdefault(message.tag, {})
        senders.setdefault(message.source, deque()).append(message)
        self._bytes[message.source] += message.nbytes
        self._count[message.source] += 1

    def take(self, receive: Receive) -> Message | None:
        """Remove and return the oldest message that fits."""
        tags = self._queues.get(receive.rank, {})
        senders = tags.get(receive.tag, {})
        fewer, more = sorted((senders, receive.sources), key=len)
        heads = [senders[source][0] for source in fewer if source in more]
        if not heads:
            return None
        message = min(heads, key=lambda head: head.number)
        senders[message.source].popleft()
        if not senders[message.source]:
            del senders[message.source]
            if not senders:
                del tags[receive.tag]
        self._bytes[message.source] -= message.nbytes
        self._count[message.source] -= 1
        return message

    def is_full(self, sender: int) -> bool:
        """Whether `sender` has more in flight than we buffer."""
        pace = self._step.pace
        too_large = self._bytes[sender] > pace.buffer_bytes
        return too_large or self._count[sender] > pace.buffer_messages

    def recipients(self, sender: int) -> set[int]:
        """The ranks that have yet to read something from `sender`."""
        return {to for to, tags in self._queues.items() if any(sender in s for s in tags.values())}

    def unread_by(self, rank: int) -> MismatchError | None:
        """The error for the messages that `rank` left behind when it returned, if it left any."""
        tags = self._queues.get(rank)
        if not tags:
            return None
        unread = [m for senders in tags.values() for queue in senders.values() for m in queue]
        return _unread_error(self._step, unread)


def send(message: Message) -> None:
    """Deliver or queue a message, and wait if the sender has too much in flight."""
    member = message.call.member
    step = member.step
    if step.relay is not None:
        step.relay.send(message)
        return
    step.pace.on_send(message)
    with step.lock:
        mailboxes = _mailboxes(step)
        if message.to in step.returned:
            raise _unread_error(step, [message])
        wait = step.blocked.get(message.to)
        if isinstance(wait, Receive) and wait.tag == message.tag and member.rank in wait.sources:
            wait.message = message
            step.release(message.to)
            return
        mailboxes.put(message)
        if not mailboxes.is_full(member.rank):
            return
        step.block(member, Room(member.rank, mailboxes))
    member.park()


def receive(call: Call, sources: Collection[int], tag: Tag) -> Message:
    """Wait for a message from one of the ranks `sources`."""
    member = call.member
    step = member.step
    if step.relay is not None:
        return step.relay.receive(call, sources, tag)
    wait = Receive(member.rank, sources, tag)
    with step.lock:
        mailboxes = _mailboxes(step)
        message = mailboxes.take(wait)
        if message is None:
            step.block(member, wait)
        elif not mailboxes.is_full(sender := message.source) and isinstance(
            step.blocked.get(sender), Room
        ):
            step.release(sender)
    if message is None:
        member.park()
        assert wait.message is not None
        message = wait.message
    step.pace.on_receive(member, message)
    return message


def _mailboxes(step: Step) -> Mailboxes:
    if step.stopped:
        raise Cancelled
    if step.mailboxes is None:
        step.mailboxes = Mailboxes(step)
    return step.mailboxes


def _unread_error(step: Step, messages: list[Message]) -> MismatchError:
    count = "a message" if len(messages) == 1 else f"{len(messages)} messages"
    sends = dict.fromkeys((m.source, m.call) for m in messages)
    rows = dict.fromkeys((rank, (str(call), stacks.show(call.site))) for rank, call in sends)
    return MismatchError(
        f"{step.topology.labels[messages[0].to]} returned and left {count} unread\n"
        f"{step.topology.table(rows)}\n"
        "Every send needs a recv with the same tag, in the same step."
    )
