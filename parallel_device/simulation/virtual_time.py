"""What each thing that a member does costs on the virtual clock."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from device_thread.errors import Cancelled, DeadlockError, InvalidArgumentError
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.matching.mailboxes import Message
from parallel_device.runtime.matching.meetings import Meeting
from parallel_device.runtime.member import Call, Member, this_thread
from parallel_device.runtime.pace import Pace
from parallel_device.runtime.step import Step
from parallel_device.runtime.tracing import events
from parallel_device.simulation import faults
from parallel_device.simulation.accounts import Account, Accounts
from parallel_device.simulation.algorithms import Plan, Planner
from parallel_device.simulation.cluster.cluster import Cluster
from parallel_device.simulation.faults import Faults
from parallel_device.simulation.links import Links
from parallel_device.simulation.scheduler import Scheduler
from parallel_device.simulation.turns import Seat, Turns

_POLLING = 1000  # cancellation points without time passing, after which later events may overtake
_SPINNING = 10_000  # and after which the timeout also counts in real seconds


class World:
    """What lasts from one simulated step to the next. Only the running step changes it."""

    def __init__(
        self,
        devices: int,
        cluster: Cluster | None,
        scheduler: Scheduler,
        injected: Faults,
        measured: bool,
    ) -> None:
        self.cluster = cluster
        self.scheduler = scheduler
        self.faults = injected
        self.measured = measured
        self.accounts = Accounts(devices)
        self.slow_devices = injected.factors(faults.Slow)
        self.slow_links = injected.factors(faults.SlowLink)
        self.planner = cluster and Planner(Links(cluster, devices, self.slow_links))
        self.now = 0.0


@dataclass(slots=True)
class _Flight:
    """A message on the network."""

    sent: float
    arrived: float | None = None
    receiver: Seat | None = None  # once it is waiting for the rest


class VirtualTime(Pace):
    """The pace of one simulated step. Only the member that has the turn changes it."""

    crew_size = 1

    def __init__(self, world: World, step: Step) -> None:
        self._world = world
        self._step = step
        self._totals: tuple[float, list[float], list[float]] | None = None  # the host's, at the end
        self._began = time.monotonic()
        self._seats = [Seat(member, world.now) for member in step.members]
        self.turns = Turns(self._seats, world.scheduler, world.now + step.timeout, self._standstill)
        # Guarded by the lock of `turns`, since a stop empties it: those waiting for the network.
        self._in_transfer: dict[Seat, None] = {}
        self._flights: dict[Message, _Flight] = {}

    def run(self, seat: Seat, job: Callable[[], None]) -> None:
        """Run a member's job on its thread, which has the turn."""
        seat.cpu_mark = time.thread_time()
        try:
            job()
        finally:
            self.turns.leave(seat)

    def close(self) -> None:
        """End the step at its latest member's time. The others have waited for that one.

        Ctrl-C may cut it short, and it is then called again. So it sets totals, and adds to none.
        """
        world = self._world
        self._totals = self._totals or self._final_totals()
        world.now, world.accounts.seconds["wait"], world.accounts.waited_for = self._totals
        self._flights.clear()
        self.turns.dispose()

    def _final_totals(self) -> tuple[float, list[float], list[float]]:
        """When the step ends, how long each device has waited by then, and been waited for."""
        accounts = self._world.accounts
        last = max(self._seats, key=lambda seat: seat.clock)
        end = max(last.clock, self.turns.now)
        waited, waited_for = accounts.seconds["wait"].copy(), accounts.waited_for.copy()
        for seat in self._seats:
            waited[seat.member.rank] += end - seat.clock
            for rank, share in _shares(seat, last, last.clock - seat.clock):
                waited_for[rank] += share
        return end, waited, waited_for

    # Waiting

    def park(self, member: Member) -> None:
        seat = self._seats[member.rank]
        self.turns.switch(seat)
        self._resume(seat, "transfer")

    def park_for(self, member: Member, seconds: float) -> bool:
        self._pass_time(self._seats[member.rank], seconds)
        return False

    def unpark(self, member: Member) -> None:
        turns, seat = self.turns, self._seats[member.rank]
        with turns.lock:
            if member.rank in turns.ready:  # a sleeper, whose timer the stop cuts short
                return
            waker = turns.holder or seat
            if self._step.stopped:
                self._wait_until(seat, turns.now)
            else:
                self._wait_until(seat, waker.clock, waker)
            turns.make_ready(seat, seat.clock)

    def now(self, member: Member) -> float:
        seat = self._seats[member.rank]
        return seat.clock + self._uncharged(seat)

    def on_stop(self) -> None:
        with self.turns.lock:
            self.turns.stop()
            for seat in list(self._in_transfer):
                self._end_transfer(seat, self.turns.now)

    # Computing

    def on_checkpoint(self, call: Call, leaves: list[Any] | None) -> None:
        seat = self._seats[call.member.rank]
        self.on_return(call.member)
        number, seat.points = seat.points, seat.points + 1
        if not self._step.stopped:
            for fault in self._world.faults.due(call.member.rank, self._step.id, number):
                self._inject(fault, seat, call, leaves)
        seat.timeless += 1
        is_polling = seat.timeless % _POLLING == 0
        if is_polling:
            self._notice_polling(seat)
        if is_polling or self._world.scheduler.preempts(call):
            self._pass_time(seat, 0)

    def on_work(self, member: Member, seconds: float, flops: float, nbytes: float) -> None:
        cluster = self._world.cluster
        if cluster is not None:
            seconds += max(
                _duration(flops, "flops", cluster.flops, 'flops="300 TFLOP/s"'),
                _duration(nbytes, "bytes", cluster.memory_bandwidth, 'memory_bandwidth="2 TB/s"'),
            )
        self._compute(self._seats[member.rank], seconds)
        if self._step.stopped:
            raise Cancelled

    def on_return(self, member: Member) -> None:
        if self._world.measured:
            seat = self._seats[member.rank]
            self._compute(seat, time.thread_time() - seat.cpu_mark)

    # Communicating

    def dismiss(self, meeting: Meeting, by: Member) -> None:
        seats = [self._seats[rank] for rank in meeting.group.ranks]
        planner = None if meeting.failed else self._world.planner
        plan = planner.collective(meeting.group, meeting.offers) if planner else []
        meeting.offers = []
        last = max(seats, key=lambda seat: seat.clock)
        with self.turns.lock:
            for seat in seats:
                self._wait_until(seat, last.clock, last)
                self._world.accounts.count(seat.member.recent[-1])
                self._in_transfer[seat] = None
            self._transfer(plan, last.clock, seats, partial(self._end_collective, seats))
        self.park(by)

    def on_send(self, message: Message) -> None:
        seat, planner = self._seats[message.source], self._world.planner
        plan = planner.message(message.source, message.to, message.nbytes) if planner else []
        flight = self._flights[message] = _Flight(seat.clock)
        self._world.accounts.count(message.call)
        if planner and message.to != message.source:
            seat.timeless = 0  # a burst of sends is no polling: the buffer's limit ends it
        with self.turns.lock:
            ends = [seat, self._seats[message.to]]
            self._transfer(plan, seat.clock, ends, partial(self._end_flight, flight))
        seat.cpu_mark = time.thread_time()

    def on_receive(self, member: Member, message: Message) -> None:
        seat, flight = self._seats[member.rank], self._flights.pop(message)
        self._world.accounts.count(member.recent[-1])
        with self.turns.lock:
            self._wait_until(seat, flight.sent, self._seats[message.source])
            if flight.arrived is not None or self._step.stopped:
                self.turns.make_ready(seat, max(seat.clock, flight.arrived or 0.0))
            else:
                flight.receiver = seat
                self._in_transfer[seat] = None
        self.park(member)

    def _transfer(
        self, plan: Plan, start: float, seats: list[Seat], on_end: Callable[[float], None]
    ) -> None:
        world = self._world
        if not any(len(phase.senders) for phase in plan) or self._step.stopped:
            on_end(start)
            return
        world.accounts.add_traffic(plan, seats[0].member.recent[-1])
        if world.slow_links:
            for seat in seats:
                world.faults.felt(faults.SlowLink, seat.member.rank)
        self.turns.network.start(plan, start, on_end)

    def _end_collective(self, seats: list[Seat], at: float) -> None:
        for seat in seats:
            self._end_transfer(seat, at)

    def _end_flight(self, flight: _Flight, at: float) -> None:
        flight.arrived = at
        if flight.receiver is not None:
            self._end_transfer(flight.receiver, at)

    def _end_transfer(self, seat: Seat, at: float) -> None:
        del self._in_transfer[seat]
        self.turns.make_ready(seat, at)

    # The clock

    def _compute(self, seat: Seat, seconds: float) -> None:
        rank = seat.member.rank
        if seconds:
            self._world.faults.felt(faults.Slow, rank)
            self._pass_time(seat, seconds * self._world.slow_devices.get(rank, 1))

    def _uncharged(self, seat: Seat) -> float:
        """The CPU time that the calling member has used since its clock was last moved."""
        if not self._world.measured or this_thread.member is not seat.member:
            return 0.0
        used = time.thread_time() - seat.cpu_mark
        return used * self._world.slow_devices.get(seat.member.rank, 1)

    def _pass_time(self, seat: Seat, seconds: float) -> None:
        self.turns.make_ready(seat, seat.clock + seconds)
        self.turns.switch(seat)
        self._resume(seat, "compute")

    def _resume(self, seat: Seat, account: Account) -> None:
        if seat.member.abandoned:
            raise Cancelled
        self._move_clock(seat, seat.due, account)
        if self._world.measured:
            seat.cpu_mark = time.thread_time()

    def _wait_until(self, seat: Seat, until: float, cause: Seat | None = None) -> None:
        if until > seat.clock:
            if cause is not None:
                self._blame(seat, cause, until - seat.clock)
            events.record_wait(seat.member, seat.clock, until)
            self._move_clock(seat, until, "wait")

    def _blame(self, waiter: Seat, late: Seat, seconds: float) -> None:
        for rank, share in _shares(waiter, late, seconds):
            self._world.accounts.blame(rank, share)
            if waiter.held_up_by == rank:
                waiter.held_up += share
            elif share > waiter.held_up:
                waiter.held_up_by, waiter.held_up = rank, share

    def _move_clock(self, seat: Seat, to: float, account: Account) -> None:
        if to > seat.clock:
            member = seat.member
            call = member.recent[-1] if account != "compute" and member.recent else None
            self._world.accounts.charge(member.rank, account, to - seat.clock, call)
            seat.clock, seat.timeless, seat.yields_until = to, 0, 0.0

    # Things going wrong

    def _inject(
        self, fault: faults.Event, seat: Seat, call: Call, leaves: list[Any] | None
    ) -> None:
        sent = [] if leaves is None or call.name == "barrier" else leaves  # its leaf is a dummy
        if isinstance(fault, faults.Corrupt) and not faults.flip_a_bit(sent):
            return
        self._world.faults.fire(fault)
        if isinstance(fault, faults.Fail):
            raise faults.InjectedFault(f"{fault} in {call}") if fault.error is None else fault.error
        if isinstance(fault, faults.Delay):
            self._pass_time(seat, fault.seconds)
        elif isinstance(fault, faults.Hang):
            self._pass_time(seat, math.inf)

    def _notice_polling(self, seat: Seat) -> None:
        """Keep a member whose clock stands still from starving those that are due later."""
        if self.turns.let_the_future_in(seat) or seat.timeless < _SPINNING:
            return
        if not self._step.stopped and time.monotonic() - self._began > self._step.timeout:
            self._expire()

    def _expire(self) -> None:
        with self.turns.lock:
            self.turns.now = min(self.turns.deadline, self._world.now + self._step.timeout)
        self._step.expire()

    def _standstill(self) -> None:
        step = self._step
        if step.timeout < math.inf:
            self._expire()
            return
        with step.lock:
            waiting = dict(step.blocked)
        rows = [(rank, ("hangs for ever", "")) for rank in self.turns.ready]
        for rank, wait in waiting.items():
            call = step.members[rank].recent[-1]
            awaited = step.topology.listing(wait.awaited())
            rows.append((rank, (f"waits for {awaited} in {call}", stacks.show(call.site))))
        step.stop(
            DeadlockError(
                f"{step.topology.listing(self.turns.ready)} will never go on\n"
                f"{step.topology.table(sorted(rows))}\n"
                "On real devices this step would hang. Give it a timeout."
            )
        )


def _shares(waiter: Seat, late: Seat, seconds: float) -> list[tuple[int, float]]:
    """Divide a wait between the late member, and whoever had held that one up more than this."""
    culprit, passed_on = late.held_up_by, 0.0
    if culprit is not None and culprit != waiter.member.rank:
        shared = waiter.held_up if waiter.held_up_by == culprit else 0.0
        passed_on = min(seconds, max(0.0, late.held_up - shared))
    shares = (culprit, passed_on), (late.member.rank, seconds - passed_on)
    return [(rank, share) for rank, share in shares if rank is not None and share > 0]


def _duration(amount: float, name: str, rate: float | None, example: str) -> float:
    if amount and rate is None:
        raise InvalidArgumentError(
            f"work({name}={amount:g}) cannot be timed, because the cluster has no such rate. "
            f"Give it one, as in {example}."
        )
    return amount / rate if rate else 0.0
