"""The scheduler of one stress run: it ignores virtual time, asks a strategy, and takes notes."""

import bisect
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.failures.stacks import Site, show
from parallel_device.simulation.scheduler import Scheduler
from parallel_device.stress.delivery.knowledge import Loops
from parallel_device.stress.delivery.questions import Overtaking, Question
from parallel_device.stress.strategies import Choice, Scripted, Situation, Strategy
from parallel_device.stress.trial import HOST, Asked, Moment

_PATIENCE = 1000  # choices for which a device may be passed over, so that polling loops end
_MAX_UNTRIED = 150

Place = tuple[str, Site | None]
"""A library call's name, or "" between lines, and where it is."""


def describe_place(place: Place) -> str:
    """`recv at train.py:31 in step`."""
    name, site = place
    return f"{name} at " * bool(name) + show(site)


class Switch(NamedTuple):
    """A choice that was not the plain one."""

    moment: Moment
    chosen: int
    plain: int
    step: int
    place: Place | None  # of the device that gave up the turn
    could_go_on: bool


class Shape(NamedTuple):
    """The start of a run in brief: how many switching points, and a checksum of them."""

    points: int
    checksum: int


class Controller(Scheduler):
    """Only whoever has the turn uses it."""

    def __init__(self, strategy: Strategy, expected: Shape | None = None) -> None:
        self.switches: list[Switch] = []
        self.untried: list[tuple[Moment, int]] = []  # the first that could follow a script
        self.answers: list[tuple[Asked, int]] = []
        self.overtakings: list[tuple[int, Overtaking]] = []  # each with its step
        self.first_to_choose: CallRecord | None = None  # of the calls that were answered
        self.loops = Loops()
        self.has_hurried_failure = False  # a failure ended its step before all rivals could show
        self.calls = 0  # a checksum of the communication, which holds only within this process
        self.choices = 0
        self.steps = 0
        self.points = self._checksum = 0  # of its shape
        self.fits = expected == self.shape  # whether the run began with the expected shape
        self._expected = expected
        self._strategy = strategy
        self._is_scripted = isinstance(strategy, Scripted)
        self._ready: list[int] = []  # in order
        self._since: dict[int, int] = {}  # when each became ready, oldest first
        self._current = HOST
        self._is_polling = False  # the current device, so the one that has waited longest is next
        self._points_by_rank: defaultdict[int, int] = defaultdict(int)
        self._repeats: dict[int, int] = {}
        self._places: dict[int, Place] = {}

    @property
    def shape(self) -> Shape:
        """Of the run so far."""
        return Shape(self.points, self._checksum)

    def begin_step(self) -> None:
        """The host starts a step."""
        self.steps += 1
        self._current = HOST
        self._points_by_rank[HOST] += 1
        self._repeats[HOST] = 0
        self._places.clear()

    def reach(self, rank: int, place: Place, *, unwinding: bool) -> None:
        """The running device is at a switching point."""
        self._points_by_rank[rank] += 1
        self._repeats[rank] = 0
        self._places[rank] = place
        if not unwinding:  # a program that has been mended does not unwind
            self._checksum = zlib.crc32(f"{rank}{place[0]};".encode(), self._checksum)
            self.points += 1
            if self._expected == (self.points, self._checksum):
                self.fits = True

    def add(self, rank: int, time: float) -> None:
        if rank not in self._since:
            self._since[rank] = self.choices
            bisect.insort(self._ready, rank)

    def next_time(self) -> float:
        return 0.0 if self._ready else math.inf

    def pick(self) -> int:
        current, ready = self._current, self._ready
        repeat = self._repeats.get(current, 0)
        self._repeats[current] = repeat + 1
        chosen = ready[0]
        if len(ready) > 1:
            self.choices += 1
            chosen, since = next(iter(self._since.items()))
            if self.choices - since <= _PATIENCE and not self._is_polling:
                chosen = self._choose(Moment(current, self._points_by_rank[current], repeat))
        ready.remove(chosen)
        del self._since[chosen]
        self._current, self._is_polling = chosen, False
        return chosen

    def defer(self, rank: int) -> None:
        self._is_polling = True

    def answer(self, questions: Iterable[Question], at_rest: bool) -> Choice | None:
        """As `Strategy.answer`."""
        choice = self._strategy.answer(questions, Situation(at_rest, self.calls))
        if choice is not None:
            question, answer = choice
            self.answers.append((question.asked, answer))
            if self.first_to_choose is None and question.call.options.get("source") is None:
                self.first_to_choose = question.call
            if (overtaking := question.overtaking(answer)) is not None:
                self.overtakings.append((question.asked.step, overtaking))
        return choice

    def _choose(self, moment: Moment) -> int:
        # The plain schedule stays with a device while it can, and then goes round the ranks.
        ready = self._ready
        plain = ready[bisect.bisect_left(ready, moment.rank) % len(ready)]
        chosen = self._strategy.choose(ready, moment, plain)
        if chosen != plain:
            place = self._places.get(moment.rank)
            switch = Switch(moment, chosen, plain, self.steps - 1, place, plain == moment.rank)
            self.switches.append(switch)
            self.untried.clear()
        elif self._is_scripted and (room := _MAX_UNTRIED - len(self.untried)):
            self.untried += ((moment, rank) for rank in ready[:room] if rank != plain)
        return chosen
