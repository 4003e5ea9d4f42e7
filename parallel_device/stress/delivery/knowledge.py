"""What each device has learnt so far, which is all that its next call can depend on."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.failures.stacks import Site
from parallel_device.runtime.step import Step
from parallel_device.stress.delivery.events import Event
from parallel_device.stress.delivery.mail import Held
from parallel_device.stress.trial import Asked

MAX_MISSES = 20
"""A device whose poll has missed so often in a row is taken to be waiting for it."""

_SHARE_OF_TIMEOUT = 0.01  # and so is one that has slept so long, lest our misses use it all up


@dataclass(eq=False)
class Started:
    """An operation that its device does not yet know to be done."""

    posted: Event
    held: Held | None = None  # if it is a receive
    ended: Event | None = None
    watched: int = 0  # the bits of the polls that were answered before it ended


@dataclass(eq=False)
class Streak:
    """A device's polls in vain since it last sent or learnt anything."""

    misses: Counter[Hashable] = field(default_factory=Counter)  # by line and what is sought
    first: Asked | None = None  # the poll that began it
    began: float = 0.0  # on the device's clock
    is_waiting: bool = False  # one of them has reached a limit


@dataclass
class Loops:
    """The loops of polls that one run has taken to be waits. Whoever has the turn writes to it."""

    # By the line of each such loop, the poll with which its device began to miss.
    firsts: dict[Site | None, Asked] = field(default_factory=dict)
    by_misses: bool = False  # some loop has reached the limit on misses
    by_sleep: bool = False  # some loop has reached the limit on sleep
    has_given_up: bool = False  # some loop has then ended without what it polled for


class Knowledge:
    """What the devices of one step know, and their polls in vain. Whoever has the turn uses it.

    `misses` is `Trial.misses`.
    """

    def __init__(self, step: Step, misses: int, loops: Loops) -> None:
        self._step = step
        self._loops = loops
        self._max_misses = misses or MAX_MISSES
        self.misses_first = bool(misses)
        self.latest = [Event() for _ in step.members]
        self.streaks = [Streak() for _ in step.members]
        self.started: dict[CallRecord, Started] = {}
        self.rivalled = 0  # the bits of the answers that would have had a rival, had they waited

    def note_rival(self, bits: int, rival: Event) -> None:
        """`rival` is a new answer to the questions with these bits, if it can do without theirs."""
        self.rivalled |= bits & ~rival.answers

    def learn(self, rank: int, *events: Event, bit: int = 0) -> Event:
        """Add to a device's past."""
        event = self.latest[rank] = Event(self.latest[rank], *events, answers=bit)
        return event

    def end(self, call: CallRecord, event: Event) -> None:
        """An operation is done. A device that waits in its call knows that at once."""
        started = self.started.get(call)
        if started is None:
            self.learn(call.rank, event)
            self.note_progress(call.rank)
        else:
            started.ended = event
            self.note_rival(started.watched, event)

    def notice(self, call: CallRecord) -> None:
        """A device finds that the operation of a started call is done."""
        started = self.started.get(call)
        if started is not None and started.ended is not None:
            del self.started[call]
            self.end(call, started.ended)
            if started.held and started.held.arrival:
                started.held.arrival.become_known()

    def miss(self, call: CallRecord, asked: Asked, sought: Hashable) -> None:
        """A device has polled in vain."""
        streak = self.streaks[call.rank]
        if not streak.misses:
            streak.first, streak.began = asked, self._step.clock.now(call.rank)
        streak.misses[sought] += 1
        if streak.misses[sought] == min(self._max_misses, MAX_MISSES):
            self._loops.by_misses = True
            self._take_for_a_wait(call)

    def is_waiting(self, call: CallRecord, sought: Hashable) -> bool:
        """Whether a device that polls again is to miss only if nothing else can move."""
        streak, step = self.streaks[call.rank], self._step
        if streak.misses[sought] >= self._max_misses:
            return True
        slept = step.clock.now(call.rank) - streak.began
        if sought in streak.misses and slept > _SHARE_OF_TIMEOUT * step.timeout:
            self._loops.by_sleep = True
            self._take_for_a_wait(call)
            return True
        return False

    def hit(self, rank: int, sought: Hashable) -> None:
        """A poll has found something. That ends a loop only if the loop was looking for it."""
        if sought in self.streaks[rank].misses:
            self.streaks[rank] = Streak()
        else:
            self.note_progress(rank)

    def note_progress(self, rank: int) -> None:
        """A device does something other than poll."""
        streak = self.streaks[rank]
        if streak.misses:
            self._loops.has_given_up |= streak.is_waiting
            self.streaks[rank] = Streak()

    def _take_for_a_wait(self, call: CallRecord) -> None:
        streak = self.streaks[call.rank]
        assert streak.first is not None
        streak.is_waiting = True
        self._loops.firsts.setdefault(call.site, streak.first)
