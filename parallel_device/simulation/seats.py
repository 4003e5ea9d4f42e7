"""One device in one simulated step: its clock, and the booking of its time as that moves."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from device_thread.gate import Gate
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Member
from parallel_device.runtime.tracing.tracer import Tracer
from parallel_device.simulation.accounts import Accounts, SiteTotals
from parallel_device.simulation.paths import SHARING, WAITING, Leg, Trail
from parallel_device.simulation.phantoms.meter import Meter
from parallel_device.simulation.plans import FREE, Plan

_ROUNDING = 1e-12  # of a time, relative to the clock


@dataclass(slots=True, eq=False)
class Flight:
    """Data on its way. It set out at `began`, when the `latecomer` had made its call."""

    began: float
    latecomer: Leg
    ended: float | None = None
    plan: Plan = FREE
    operations: Sequence[Operation[Any]] = ()  # those that its end completes


class Stride(NamedTuple):
    """Computation and then a collective, which a device has made ahead of its clock."""

    seconds: float
    plan: Plan
    site: SiteTotals
    span: str


class Stopwatch:
    """Counts the time during which at least one `start` has had no `stop`."""

    def __init__(self) -> None:
        self._running = 0
        self._since = self._total = 0.0

    def start(self, at: float) -> None:
        """One more thing is under way."""
        self._total, self._since = self.read(at), at
        self._running += 1

    def stop(self, at: float) -> None:
        """One thing fewer is under way."""
        self._total, self._since = self.read(at), at
        self._running -= 1

    def read(self, at: float) -> float:
        """The total by a time that is no earlier than the last `start` or `stop`."""
        return self._total + (max(at - self._since, 0.0) if self._running else 0.0)


class Seat:
    """A member's place in the simulation. It is used with the turn, or under the turns' lock."""

    def __init__(
        self, member: Member, clock: float, meter: Meter, accounts: Accounts, tracer: Tracer | None
    ) -> None:
        self.member = member
        self.rank = member.rank
        self.clock = clock
        self.meter = meter
        self.gate = Gate()  # opens when it gets the turn, and perhaps earlier
        self.start: Callable[[], None] | None = None  # hands it to its thread, on its first turn
        self.gone = False  # finished, or evicted
        self.due = 0.0  # when it was last made ready to go on
        self.points = 0  # cancellation points so far
        self.site: stacks.Site | None = None  # of the latest
        self.runs_elsewhere = False  # in a process that cannot be seen to be busy
        self.cpu_time: Callable[[], float] = time.thread_time  # asked on its own thread
        self.cpu_mark = 0.0  # its CPU time, up to which it has been charged
        self.computed = 0.0  # seconds, in this step
        self.flights: dict[Operation[Any], Flight] = {}  # of its operations that have matched
        self.landed: tuple[Flight, CallRecord] | None = None  # the latest of them to end
        self.in_background = Stopwatch()  # runs while transfers that it started are under way
        self.awaiting = 0  # collectives and receives that it has started, and that are not done
        self.strides: deque[Stride] = deque()  # that its clock has yet to follow
        self.is_ahead = False  # its present call adds one
        # For telling a loop that polls from one that gets on:
        self.misses: dict[Hashable, int] = {}  # polls in vain since it last got anywhere
        self.timeless = 0  # cancellation points since its clock last moved
        self.allowance = 0  # how many will not count, since they may be for started transfers
        self.watches_clock = False  # it has read its clock since it last polled in vain
        self.paused = 0.0  # the time that has passed in such a loop
        self.yields_until = 0.0  # while its clock stands still, what is due by then goes first
        self._incoming = self._open_to_any = 0  # messages on their way, and such started receives
        self._hides_one = False
        self._trail = Trail(self.rank, clock, meter)
        self._accounts = accounts
        self._totals = accounts.by_rank
        self._tracer = tracer

    def as_latecomer(self) -> Leg:
        """What has led up to now, for a device that waits for this one."""
        return self._trail.leg(self.clock)

    def note_started(self, call: CallRecord, change: int, at: float) -> None:
        """Count a started call as open, with 1, or as done, with -1."""
        if call.name != "send":
            self.awaiting += change
        if call.name == "recv" and call.options["source"] is None:
            self._open_to_any += change
            self.note_incoming(0, at)

    def note_incoming(self, change: int, at: float) -> None:
        """Count a message as on its way here, or not. A receive from any source may hide it."""
        self._incoming += change
        if (hides := bool(self._incoming and self._open_to_any)) != self._hides_one:
            self._hides_one = hides
            (self.in_background.start if hides else self.in_background.stop)(at)

    def compute_until(self, until: float, is_charged: bool = True) -> None:
        """Book the time until `until` as computation: its meter's, or else its latest call's."""
        if until > self.clock:
            seconds = self._move_clock(until)
            self._totals["compute"][self.rank] += seconds
            self.computed += seconds
            self._trail.computed += seconds
            if not is_charged:
                key, work = (self.member.span, stacks.place(self.site)), self.meter.work
                work[key] = work.get(key, 0.0) + seconds

    def transfer_until(self, until: float, plan: Plan, site: SiteTotals, span: str) -> None:
        """Book a transfer that began at its clock's time."""
        self._note_transfer(plan, until - self.clock, site, span)
        self._book_transfer(until, site)

    def wait_until(self, until: float, call: CallRecord, latecomer: Leg | None = None) -> None:
        """Book the time until `until` as spent waiting in `call`, for the end of a leg."""
        if until <= self.clock:
            return
        site, reached = self._accounts.site(call), self.clock
        if latecomer is not None and reached < latecomer.until <= until:
            self._trail.follow(latecomer)
            reached = latecomer.until
        if until > reached:  # such as for a timeout
            self._trail.add_transfer(
                (self.member.span, site.place, site.name, WAITING), until - reached
            )
        if self._tracer is not None:
            self._tracer.add_wait(self.rank, self.clock, until)
        seconds = self._move_clock(until)
        self._totals["wait"][self.rank] += seconds
        site.wait += seconds
        if (call.awaits or call).name == "send":
            self._totals["buffer_wait"][self.rank] += seconds

    def follow(self, flight: Flight, call: CallRecord, until: float) -> None:
        """Move on to a time in a flight, by a wait and then a transfer."""
        self.wait_until(flight.began, call, flight.latecomer)
        if until > self.clock:
            # All of the transfer is on the path, also what this device has computed beside.
            site = self._accounts.site(call)
            self._trail.follow(flight.latecomer)
            self._note_transfer(flight.plan, until - flight.latecomer.until, site, self.member.span)
            self._book_transfer(until, site)

    def catch_up(self) -> None:
        """Move on to the end of its latest operation."""
        if self.landed is not None:
            (flight, call), self.landed = self.landed, None
            self.follow(flight, call, flight.ended or 0.0)

    def _book_transfer(self, until: float, site: SiteTotals) -> None:
        seconds = self._move_clock(until)
        self._totals["transfer"][self.rank] += seconds
        site.transfer += seconds

    def _note_transfer(self, plan: Plan, seconds: float, site: SiteTotals, span: str) -> None:
        shared = seconds - plan.seconds
        if shared > _ROUNDING * (self.clock + seconds):
            self._trail.add_transfer((span, site.place, site.name, SHARING), shared)
            seconds = plan.seconds
        self._trail.add_transfer((span, site.place, site.name, plan.delays), seconds)

    def _move_clock(self, to: float) -> float:
        seconds = to - self.clock
        self.clock, self.timeless, self.yields_until = to, 0, 0.0
        self.misses.clear()
        return seconds
