"""One device in one simulated step: its clock, and the booking of its time as that moves."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from device_thread.gate import Gate
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Member
from parallel_device.runtime.tracing.tracer import Tracer
from parallel_device.simulation.accounts import Account, Accounts


class Latecomer(NamedTuple):
    """A device that keeps others waiting, and for whom it had itself waited most, and how long."""

    rank: int
    held_up_by: int | None
    held_up: float


@dataclass(slots=True, eq=False)
class Flight:
    """Data on its way. It set out at `began`, when `latecomer` had made its call."""

    began: float
    latecomer: Latecomer
    ended: float | None = None
    is_free: bool = True  # nothing crosses a link
    operations: Sequence[Operation[Any]] = ()  # those that its end completes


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
        self, member: Member, clock: float, accounts: Accounts, tracer: Tracer | None
    ) -> None:
        self.member = member
        self.rank = member.rank
        self.clock = clock
        self.gate = Gate()  # opens when it gets the turn, and perhaps earlier
        self.start: Callable[[], None] | None = None  # hands it to its thread, on its first turn
        self.gone = False  # finished, or evicted
        self.due = 0.0  # when it was last made ready to go on
        self.points = 0  # cancellation points so far
        self.cpu_mark = 0.0  # its thread's CPU time, up to which it has been charged
        self.held_up_by: int | None = None  # the rank for which it has waited most in this step
        self.held_up = 0.0  # and for how long
        self.flights: dict[Operation[Any], Flight] = {}  # of its operations that have matched
        self.landed: tuple[Flight, CallRecord] | None = None  # the latest of them to end
        self.in_background = Stopwatch()  # runs while transfers that it started are under way
        # For telling a loop that polls from one that gets on:
        self.misses: dict[Hashable, int] = {}  # polls in vain since it last got anywhere
        self.timeless = 0  # cancellation points since its clock last moved
        self.allowance = 0  # how many will not count, since they may be for started transfers
        self.watches_clock = False  # it has read its clock since it last polled in vain
        self.paused = 0.0  # the time that has passed in such a loop
        self.yields_until = 0.0  # while its clock stands still, what is due by then goes first
        self._accounts = accounts
        self._tracer = tracer

    def as_latecomer(self) -> Latecomer:
        """What a device that waits for this one now will blame."""
        return Latecomer(self.rank, self.held_up_by, self.held_up)

    def move_clock(self, to: float, account: Account, call: CallRecord | None = None) -> None:
        """Book the time until `to`, unless that is past."""
        if to > self.clock:
            self._accounts.charge(self.rank, account, to - self.clock, call)
            self.clock, self.timeless, self.yields_until = to, 0, 0.0
            self.misses.clear()

    def wait_until(self, until: float, call: CallRecord, late: Latecomer | None = None) -> None:
        """Book the time until `until` as spent waiting in `call`, for the device `late`."""
        if until <= self.clock:
            return
        for rank, share in self.shares(late, until - self.clock) if late else ():
            self._accounts.blame(rank, share)
            if self.held_up_by == rank:
                self.held_up += share
            elif share > self.held_up:
                self.held_up_by, self.held_up = rank, share
        if self._tracer is not None:
            self._tracer.add_wait(self.rank, self.clock, until)
        self.move_clock(until, "wait", call)

    def catch_up(self) -> None:
        """Move on to the end of its latest operation, by a wait and then a transfer."""
        if self.landed is not None:
            (flight, call), self.landed = self.landed, None
            self.wait_until(flight.began, call, flight.latecomer)
            self.move_clock(flight.ended or 0.0, "transfer", call)

    def shares(self, late: Latecomer, seconds: float) -> list[tuple[int, float]]:
        """Divide a wait between the latecomer, and whoever had held that one up more than this."""
        culprit, passed_on = late.held_up_by, 0.0
        if culprit is not None and culprit != self.rank:
            shared = self.held_up if self.held_up_by == culprit else 0.0
            passed_on = min(seconds, max(0.0, late.held_up - shared))
        shares = (culprit, passed_on), (late.rank, seconds - passed_on)
        return [(rank, share) for rank, share in shares if rank is not None and share > 0]
