"""The calls whose outcome depends on when things arrive, and the answers that each can have."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation
from parallel_device.stress.delivery.events import Event, any_precedes
from parallel_device.stress.delivery.knowledge import MAX_MISSES, Knowledge, Streak
from parallel_device.stress.delivery.mail import Arrival, Held, Mail, may_come_later
from parallel_device.stress.trial import MISS, Asked


class Overtaking(NamedTuple):
    """In `call`, a device gets `winner` or nothing, although `loser` was ready first."""

    call: CallRecord
    winner: CallRecord | None
    loser: CallRecord


class Question(ABC):
    """An answer is a sender's rank, a place in a list of operations, or `MISS`."""

    def __init__(self, asked: Asked, call: CallRecord, mail: Mail, knowledge: Knowledge) -> None:
        self.asked = asked
        self.call = call
        self.answer: int | None = None
        self.is_watched = False  # set by a strategy that will ask `has_rival`
        self.is_repeat = False  # its device has just polled for the same in vain
        self.is_waiting = False  # so often that it misses again only if nothing else can move
        self._mail = mail
        self._knowledge = knowledge
        self._streak = Streak()
        self._sought: Hashable = None  # if it may miss
        self._bit = 0
        self._has_refused = False  # an answer that was at hand, and may yet be allowed

    def allow_miss(self, call: CallRecord, sought: Hashable) -> None:
        """Its device is in a call that will take no for an answer."""
        self.call, self._sought = call, (call.site, sought)
        self._streak = self._knowledge.streaks[call.rank]
        self.is_repeat = self._sought in self._streak.misses
        self.is_waiting = self._knowledge.is_waiting(call, self._sought)

    @property
    def is_idle(self) -> bool:
        """After the run: whether it was just one more turn of a loop that waited."""
        # If the loop polls for several things, the later ones are a miss behind.
        is_in_loop = self._streak.misses[self._sought] >= MAX_MISSES - 1
        return self.is_repeat and self._streak.is_waiting and is_in_loop

    @property
    def has_rival(self) -> bool:
        """After the run: whether it could have had a new answer, had it been put off."""
        return self._has_refused or bool(self._bit & self._knowledge.rivalled)

    def options(self, most: float = math.inf) -> Iterator[int]:
        """The answers that it can have now, the plain one first. It looks at about `most` hits.

        A repeated poll misses first. That shows in one run whether its loop ends by itself.
        """
        self._has_refused = False
        misses_first = self.is_repeat or self._knowledge.misses_first
        if not misses_first:
            yield from self._hits(most)
        if self._sought is not None and not self.is_waiting:
            if self.may_miss():
                yield MISS
            else:
                self._has_refused = True
        if misses_first:
            yield from self._hits(most)

    def settle(self, answer: int, bit: int) -> None:
        """Take an answer. `bit` marks all that follows from it, if it is watched."""
        self.answer, self._bit = answer, bit
        if answer == MISS:
            self._knowledge.miss(self.call, self.asked, self._sought)
        elif self._sought is not None:
            self._knowledge.hit(self.call.rank, self._sought)

    @abstractmethod
    def may_miss(self) -> bool:
        """Whether its device can still be without what it seeks."""

    @abstractmethod
    def subject(self, answer: int) -> CallRecord:
        """The call whose message or result a hit stands for."""

    @abstractmethod
    def overtaking(self, answer: int) -> Overtaking | None:
        """What an answer passes over, if anything."""

    @abstractmethod
    def _candidates(self) -> Iterator[tuple[int, bool]]:
        """The hits that are at hand, and whether each is allowed."""

    def _hits(self, most: float) -> Iterator[int]:
        has_any = False
        for count, (answer, is_allowed) in enumerate(self._candidates(), 1):
            if is_allowed:
                has_any = True
                yield answer
            else:
                self._has_refused = True
            if has_any and count >= most:
                return


class Matching(Question):
    """Which sender's message does a receive or a probe get? A miss withdraws it."""

    def __init__(self, asked: Asked, held: Held, mail: Mail, knowledge: Knowledge) -> None:
        super().__init__(asked, held.receive.call, mail, knowledge)
        self.held = held
        self.heads: dict[int, Arrival] = {}  # by sender, as of the latest `options`

    @property
    def may_be_withdrawn(self) -> bool:
        """Whether its device is trying to."""
        return self._sought is not None

    def options(self, most: float = math.inf) -> Iterator[int]:
        self.heads = {head.source: head for head in self._mail.heads(self.held)}
        return super().options(most)

    def settle(self, answer: int, bit: int) -> None:
        super().settle(answer, bit)
        self.held.bit = bit
        if bit:
            pattern = self.held.pattern
            pattern.watched |= bit
            for source in self.heads:
                pattern.offered[source] = pattern.offered.get(source, 0) | bit

    def may_miss(self) -> bool:
        return may_come_later(self._awaited(), self._knowledge.latest[self.call.rank])

    def subject(self, answer: int) -> CallRecord:
        return self.heads[answer].call

    def overtaking(self, answer: int) -> Overtaking | None:
        first = next(iter(self.heads), answer)
        if first == answer:
            return None
        winner = None if answer == MISS else self.subject(answer)
        return Overtaking(self.call, winner, self.subject(first))

    def _candidates(self) -> Iterator[tuple[int, bool]]:
        awaited = self._awaited()
        for source, head in self.heads.items():
            yield source, self._mail.may_take(self.held, head, awaited)

    def _awaited(self) -> set[Arrival]:
        return {head for head in self.heads.values() if head.is_reached}


class Poll(Question):
    """Which of some operations is the first in their list that is done?

    News of a send or a collective may take any time to reach its device. A receive is done as soon
    as its message has arrived, which other answers may already have settled.
    """

    def __init__(
        self,
        asked: Asked,
        call: CallRecord,
        mail: Mail,
        knowledge: Knowledge,
        operations: Sequence[Operation[Any]],
        would_end: Callable[[Operation[Any]], bool],
    ) -> None:
        super().__init__(asked, call, mail, knowledge)
        self._operations = operations
        self._would_end = would_end

    def settle(self, answer: int, bit: int) -> None:
        super().settle(answer, bit)
        knowledge, operations = self._knowledge, self._operations
        passed = operations if answer == MISS else operations[:answer]
        for operation in operations if bit else ():
            started = knowledge.started.get(operation.call)
            if started is None:  # it is known to be done, so none behind it can be the first
                break
            started.watched |= bit
        if answer != MISS:
            knowledge.note_progress(self.call.rank)
            knowledge.notice(operations[answer].call)
        now = knowledge.learn(self.call.rank, bit=bit)
        for held in filter(None, map(self._held, passed)):
            held.put_after(now)
        self._operations = ()  # they hold results

    def may_miss(self) -> bool:
        held = self._held(self._operations[0])
        now = self._knowledge.latest[self.call.rank]
        return held is None or may_come_later(self._mail.awaited(held), now)

    def subject(self, answer: int) -> CallRecord:
        operation = self._operations[answer]
        held = self._held(operation)
        return held.arrival.call if held and held.arrival else operation.call

    def overtaking(self, answer: int) -> Overtaking | None:
        winner = None if answer == MISS else self.subject(answer)
        for index, operation in enumerate(self._operations):
            if index == answer:
                break
            if self._would_end(operation):
                return Overtaking(self.call, winner, self.subject(index))
            if (held := self._held(operation)) and (heads := self._mail.heads(held)):
                return Overtaking(self.call, winner, heads[0].call)
        return None

    def _candidates(self) -> Iterator[tuple[int, bool]]:
        knowledge = self._knowledge
        awaited: set[Event] = set()  # by those that come earlier in the list
        for index, operation in enumerate(self._operations):
            started = knowledge.started.get(operation.call)
            if self._would_end(operation):
                ended = [started.ended] if started and started.ended else []
                yield index, not any_precedes(awaited, [knowledge.latest[self.call.rank], *ended])
            if started is None:
                return
            if started.held is not None:
                awaited |= self._mail.awaited(started.held)

    def _held(self, operation: Operation[Any]) -> Held | None:
        started = self._knowledge.started.get(operation.call)
        return started.held if started else None
