"""Receives that are held back from the mailboxes, and the messages that each may still take.

A receive takes the first to arrive of the messages that fit it and that no older receive takes.
So all the others arrive after its message, and after each moment at which it was seen to have none.
Those events are the receive's `fence`. A message that nobody has taken yet counts as behind every
fence that it fits. That may refuse an answer for now, but it never leads into a dead end.
"""

import bisect
import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Set
from operator import attrgetter

from parallel_device.rules.mesh import Group
from parallel_device.runtime.matching.mailboxes import Mailboxes, Receive
from parallel_device.runtime.matching.messages import ANY_TAG, Message
from parallel_device.stress.delivery.events import Event, any_precedes

_number = attrgetter("number")


class Pattern:
    """One device's receives that fit the same messages."""

    def __init__(self, sources: Collection[int]) -> None:
        self.sources = sources
        self.open: OrderedDict[Held, None] = OrderedDict()  # those without an answer, oldest first
        # These two cover all its receives, in order. Each fence is among the causes of the next.
        self.numbers: list[int] = []
        self.fences: list[Event] = []
        self.watched = 0  # the bits of their answers
        # By sender, the bits of the answers for which it already had a message on offer.
        self.offered: dict[int, int] = {}


class Held:
    """A receive or a probe that its device has posted."""

    def __init__(self, receive: Receive, posted: Event, pattern: Pattern, number: int) -> None:
        self.receive = receive
        self.posted = posted
        self.pattern = pattern
        self.number = number
        self.fence = Event(*pattern.fences[-1:], is_open=True)  # until it has its answer
        self.arrival: Arrival | None = None  # once it has its message
        self.bit = 0  # of its answer, if that is watched

    def put_after(self, event: Event) -> None:
        """At `event`, it had no message yet."""
        (self.arrival or self.fence).causes.append(event)


class Channel:
    """The messages from one device to another, which arrive in order."""

    def __init__(self) -> None:
        self.last: Arrival | None = None
        self.reached = -1  # the number of the last one that a receive or a probe has had
        self.known = -1  # and of the last that the device has learnt of


class Arrival(Event):
    """A message reaches its receiver. It is open until that knows that a receive has taken it."""

    __slots__ = ("_mail", "call", "channel", "message", "number", "source")

    def __init__(self, mail: "Mail", message: Message, sent: Event, channel: Channel) -> None:
        super().__init__(sent, is_open=True)
        self.causes += [channel.last] if channel.last else []
        self._mail = mail
        self.message: Message | None = message  # until it is taken
        self.call, self.source, self.number = message.call, message.source, message.number
        self.channel = channel

    @property
    def is_reached(self) -> bool:
        """Whether it can be the cause of anything but its sender's next arrival."""
        return self.number <= max(self.channel.reached, self.channel.known)

    def leads(self) -> Iterable[Event]:
        fences = self._mail.fences(self.message) if self.message else ()
        return [*super().leads(), *fences]

    def become_known(self) -> None:
        """Its receiver learns of it."""
        self.channel.known = max(self.channel.known, self.number)
        self.is_open = self.message is not None


def may_come_later(arrivals: Set[Arrival], now: Event) -> bool:
    """Whether all of a device's `arrivals` can be after the latest event on that device."""
    is_any_known = any(each.number <= each.channel.known for each in arrivals)
    return not is_any_known and not any_precedes(arrivals, [now])


class Mail:
    """The held receives and the untaken messages of one step. Whoever has the turn uses it."""

    def __init__(self, mailboxes: Mailboxes) -> None:
        self._mailboxes = mailboxes
        self._numbers = itertools.count()
        self._arrivals: dict[Message, Arrival] = {}
        self._channels: defaultdict[tuple[int, int], Channel] = defaultdict(Channel)
        # By receiver, context, tag and sender, and then by group if the sender is `None`.
        self._patterns: dict[Hashable, dict[str, Pattern]] = {}

    def add_message(self, message: Message, sent: Event) -> Arrival:
        """Note a message that is now in the mailboxes."""
        channel = self._channels[message.source, message.to]
        channel.last = self._arrivals[message] = Arrival(self, message, sent, channel)
        return channel.last

    def add_receive(self, receive: Receive, group: Group, posted: Event) -> Held:
        """Hold a receive."""
        key = receive.call.rank, *receive.topic, receive.source
        patterns = self._patterns.setdefault(key, {})
        among = group.key if receive.source is None else ""
        pattern = patterns[among] = patterns.get(among) or Pattern(receive.sources)
        held = Held(receive, posted, pattern, next(self._numbers))
        pattern.open[held] = None
        pattern.numbers.append(held.number)
        pattern.fences.append(held.fence)
        return held

    def patterns(self, message: Message) -> Iterator[Pattern]:
        """Those that a message fits."""
        for tag in message.tag, ANY_TAG:
            for source in message.source, None:
                patterns = self._patterns.get((message.to, message.context, tag, source), {})
                yield from (each for each in patterns.values() if message.source in each.sources)

    def receives(self, message: Message) -> list[Held]:
        """The oldest open receive of each pattern that a message fits."""
        return [next(iter(pattern.open)) for pattern in self.patterns(message) if pattern.open]

    def fences(self, message: Message, taker: float = math.inf) -> Iterator[Event]:
        """What a message must arrive after, if the receive of this number takes it."""
        for pattern in self.patterns(message):
            if count := bisect.bisect_right(pattern.numbers, taker):
                yield pattern.fences[count - 1]

    def heads(self, held: Held) -> list[Arrival]:
        """Each sender's first untaken message that fits a receive, in the order of their sends."""
        messages = sorted(self._mailboxes.candidates(held.receive), key=_number)
        return [self._arrivals[message] for message in messages]

    def awaited(self, held: Held) -> set[Arrival]:
        """The arrivals that a receive must be without if it is not done, and that lead anywhere."""
        arrivals = [held.arrival] if held.arrival else self.heads(held)
        return {arrival for arrival in arrivals if arrival.is_reached}

    def may_take(self, held: Held, head: Arrival, awaited: set[Arrival]) -> bool:
        """Whether a message is this receive's to take, and can arrive ahead of its rivals."""
        assert head.message is not None
        if min(self.receives(head.message), key=_number) is not held:
            return False
        causes = itertools.chain(head.causes, self.fences(head.message, held.number))
        has_rivals = len(awaited) > (head in awaited)
        return not (has_rivals and any_precedes(awaited, causes, skip=head))

    def take(self, held: Held, head: Arrival) -> Message:
        """Settle that a receive has this message."""
        message = head.message
        assert message is not None
        self.end(held, head)
        held.arrival = head
        head.channel.reached = max(head.channel.reached, head.number)
        if held.receive.takes:
            head.causes += self.fences(message, held.number)
            head.message = None
            del self._arrivals[message]
        return message

    def end(self, held: Held, event: Event) -> None:
        """Settle that a receive is open until `event`."""
        held.fence.causes.append(event)
        held.fence.is_open = False
        del held.pattern.open[held]

    def close(self) -> None:
        """Let go of the messages."""
        for arrival in self._arrivals.values():
            arrival.message = None
        self._arrivals.clear()
        self._patterns.clear()
        self._channels.clear()
