"""The clock of a simulated step: what waiting, computing and faults cost on it."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from device_thread.errors import Cancelled, DeadlockError, InvalidArgumentError
from parallel_device.rules.rule import Offer
from parallel_device.runtime.clock import Clock, Wait
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.observer import Observer
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Member, Step, this_thread
from parallel_device.runtime.tracing.tracer import tracer_of
from parallel_device.simulation import faults
from parallel_device.simulation.accounts import Account
from parallel_device.simulation.ahead import AheadMatcher, Follower, may_go_ahead
from parallel_device.simulation.paths import WAITING, Leg, OnPath
from parallel_device.simulation.phantoms.meter import Meter
from parallel_device.simulation.seats import Flight, Seat
from parallel_device.simulation.transfers import Transfers
from parallel_device.simulation.turns import Turns
from parallel_device.simulation.world import World

_LOOKS = 10  # polls in vain for one thing, after which the devices that can run go first
_MISSES = 100  # and after which later events may overtake the device too
_POLLING = 1000  # or cancellation points of any kind without time passing
_SPINNING = 10_000  # and after so many of those, the timeout also counts in real seconds


class _Ending(NamedTuple):
    """What a step leaves in the world."""

    time: float
    totals: dict[Account, list[float]]
    path: dict[OnPath, float]


class VirtualTime(Clock, Observer):
    """Only the member that has the turn changes it, or a stop, under the turns' lock."""

    def __init__(self, world: World, step: Step) -> None:
        self._world = world
        self._step = step
        self._ending: _Ending | None = None  # the host's
        self._began = time.monotonic()
        self._tracer = tracer_of(step)
        self._seats = list(map(self._make_seat, step.members))
        self.turns = Turns(self._seats, world.scheduler, world.now + step.timeout, self._standstill)
        self.transfers = Transfers(world, step, self.turns)
        # A trace needs each call's times at once, and measured compute would charge for our own.
        has_alike = world.topology.size < world.topology.mesh.everyone.size
        self._goes_ahead = has_alike and not self._tracer and not world.measured
        if self._goes_ahead:
            step.matcher = AheadMatcher(step, self.transfers, world, self._seats, self._settle)

    def _make_seat(self, member: Member) -> Seat:
        world, slowdown = self._world, self._world.slow_devices.get(member.rank, 1)
        meter = member.features[Meter] = Meter(
            member, world.memories[member.rank], world.cluster, slowdown
        )
        return Seat(member, world.now, meter, world.accounts, self._tracer)

    def run(self, seat: Seat, job: Callable[[], None]) -> None:
        """Run a member's job on its thread, which has the turn."""
        seat.cpu_mark = seat.cpu_time()
        try:
            job()
        finally:
            self.turns.leave(seat)

    def close(self) -> None:
        """End the step at its latest member's time. The others have waited for that one.

        Ctrl-C may cut it short, and it is then called again. So it sets totals, and adds to none.
        """
        world = self._world
        ending = self._ending = self._ending or self._end()
        world.now = ending.time
        world.accounts.by_rank.update(ending.totals)
        world.accounts.path.update(ending.path)
        self.turns.dispose()
        self.transfers.close()

    def _end(self) -> _Ending:
        accounts, seats = self._world.accounts, self._seats
        # Of those that end together, one that has computed least has waited for the cause.
        last = max(seats, key=lambda seat: (seat.clock, -seat.computed))
        end = max(last.clock, self.turns.now)
        leg = last.as_latecomer()
        if end > leg.until:  # a timeout has run out
            leg = Leg(leg, last.rank, end, 0.0, {}, {("", None, "", WAITING): end - leg.until})
        path, slowness = accounts.with_path(
            leg, [seat.computed for seat in seats], self._world.slow_devices
        )
        waited, flops = accounts.by_rank["wait"].copy(), accounts.by_rank["flops"].copy()
        for seat in seats:
            waited[seat.rank] += end - seat.clock
            # A stop may have come before all that was noted had been done.
            is_cut_short = self._step.stopped and seat.computed < seat.meter.taken
            done = seat.computed / seat.meter.taken if is_cut_short else 1
            flops[seat.rank] += seat.meter.flops * done
        if self._tracer is not None:
            stretches = [(x.rank, x.before.until, x.until) for x in leg.back() if x.before]
            self._tracer.add_ending([seat.clock for seat in seats], end, stretches[::-1])
        return _Ending(end, {"wait": waited, "flops": flops, "slowness": slowness}, path)

    # As a clock

    def now(self, rank: int | None) -> float:
        if rank is None:
            return self.turns.now
        return self._seats[rank].clock + self._uncharged(self._seats[rank])

    def park(self, wait: Wait, seconds: float) -> bool:
        seat = self._seats[wait.call.rank]
        if not wait.operations:
            self._pass_time(seat, seconds)
            return False
        self.turns.switch(seat)
        self._resume(seat)
        return True

    def wake(self, wait: Wait) -> None:
        if not wait.operations:
            return  # a sleeper, whose timer `stop` cuts short
        turns, seat = self.turns, self._seats[wait.call.rank]
        with turns.lock:
            if wait.cause is not None:
                seat.catch_up()
            else:
                self._cut_short(seat, wait)
            turns.make_ready(seat, seat.clock)

    def read(self, rank: int) -> float:
        seat = self._seats[rank]
        if seat.strides:
            self._settle(seat)
        seat.watches_clock = True
        return self.now(rank)

    def give_way(self, rank: int, sought: Hashable) -> None:
        # A few looks cost no time, so that a device can go on with other work.
        seat = self._seats[rank]
        misses = seat.misses[sought] = seat.misses.get(sought, 0) + 1
        watches_clock, seat.watches_clock = seat.watches_clock, False
        if misses < _LOOKS:
            return
        self.turns.defer(seat)
        if watches_clock:  # it may have a deadline, which a leap to the next event would miss
            pause = max(1e-6, seat.paused / 50)
            seat.paused += pause
            self._pass_time(seat, pause)
        elif misses >= _MISSES:
            self.turns.let_the_future_in(seat)

    def spend(self, rank: int, seconds: float, flops: float, nbytes: float) -> None:
        seat, cluster = self._seats[rank], self._world.cluster
        if cluster is not None:
            _require_rate(flops, "flops", cluster.flops, 'flops="300 TFLOP/s"')
            _require_rate(nbytes, "bytes", cluster.memory_bandwidth, 'memory_bandwidth="2 TB/s"')
        seat.meter.charge(flops, nbytes, stacks.place(seat.site), seconds)
        self._settle(seat)
        if self._step.stopped:
            raise Cancelled

    def measure_with(self, rank: int, cpu_time: Callable[[], float]) -> None:
        seat = self._seats[rank]
        seat.runs_elsewhere, seat.cpu_time, seat.cpu_mark = True, cpu_time, cpu_time()

    def stop(self) -> None:
        self.turns.stop()

    # As an observer

    def on_checkpoint(self, call: CallRecord, leaves: list[Any] | None) -> None:
        seat = self._seats[call.rank]
        number, seat.points = seat.points, seat.points + 1
        seat.is_ahead = self._goes_ahead and may_go_ahead(seat, call, leaves)
        if seat.is_ahead:
            return
        self._charge_cpu(seat)
        has_passed_turn, seat.site = self._settle(seat), call.site
        if not self._step.stopped:
            for fault in self._world.faults.due(call.rank, self._step.id, number):
                self._inject(fault, seat, call, leaves)
        # A blocking collective gives up the turn anyway, and the order of arrival changes nothing.
        gives_way = self._is_polling(seat, call) or call.rule is None or call.started
        if gives_way and not has_passed_turn:
            self._pass_time(seat, 0)
        if call.started:
            seat.note_started(call, 1, self.turns.now)
        if call.started and call.rule is not None:
            self.transfers.started[call] = seat.as_latecomer()
        elif call.awaits is not None and call.name.startswith("wait"):
            self.transfers.loans.take_back(call, self._step.topology.labels[call.rank])

    def on_lend(self, call: CallRecord, offer: Offer) -> None:
        self.transfers.loans.lend(call, offer)

    def on_complete(self, operations: Sequence[Operation[Any]]) -> None:
        with self.turns.lock:
            for operation in operations:
                seat = self._seats[operation.call.rank]
                if operation.call.started:
                    seat.note_started(operation.call, -1, self.turns.now)
                flight = seat.flights.pop(operation, None)
                if flight is None and operation.under_way:
                    continue  # another `ParallelDevice` has ended it, in real time
                if flight is None and (seat is not self.turns.holder or self.transfers.arriving):
                    flight = self._cause()
                if flight is not None:
                    seat.landed = flight, operation.call
                _note_progress(seat)

    def on_return(self, rank: int, error: BaseException | None) -> None:
        self._charge_cpu(self._seats[rank])
        self._settle(self._seats[rank])

    # Passing time

    def _charge_cpu(self, seat: Seat) -> None:
        if self._world.measured:
            seat.meter.charge(0, 0, None, seat.cpu_time() - seat.cpu_mark)

    def _uncharged(self, seat: Seat) -> float:
        """The computation that a member has done since its clock was last moved."""
        if not self._world.measured or this_thread.member is not seat.member:
            return seat.meter.owed
        return seat.meter.owed + (seat.cpu_time() - seat.cpu_mark) * seat.meter.slowdown

    def _settle(self, seat: Seat) -> bool:
        """Have a device's clock catch up with what it has done. Say whether that took time."""
        if seat.strides:
            self._follow_strides(seat)
        elif seat.meter.owed:
            self._world.faults.felt(faults.Slow, seat.rank)
            self._pass_time(seat, seat.meter.take_owed(), is_charged=True)
        else:
            return False
        return True

    def _follow_strides(self, seat: Seat) -> None:
        turns, owed = self.turns, seat.meter.take_owed()
        with turns.lock:
            follower = Follower(
                seat, self._world, turns, lambda: turns.make_ready(seat, seat.clock + owed)
            )
            turns.make_ready(seat, math.inf)  # which a stop cuts short
            if not self._step.stopped:
                follower.set_out()
        turns.switch(seat)
        follower.book_cut_short()
        self._resume(seat, is_charged=True)

    def _pass_time(self, seat: Seat, seconds: float, is_charged: bool = False) -> None:
        self.turns.make_ready(seat, seat.clock + seconds)
        before = seat.in_background.read(seat.clock) if seconds else 0.0
        self.turns.switch(seat)
        self._resume(seat, is_charged)
        if seconds:
            overlapped = seat.in_background.read(seat.due) - before
            self._world.accounts.by_rank["overlapped"][seat.rank] += overlapped

    def _resume(self, seat: Seat, is_charged: bool = False) -> None:
        """Book the time for which a device has been without the turn."""
        if seat.member.abandoned:
            raise Cancelled
        if seat.due > seat.clock:
            seat.compute_until(seat.due, is_charged)
        if seat.landed:  # if it has let later events overtake it, one of them may be its own
            seat.catch_up()
        if self._world.measured:
            seat.cpu_mark = seat.cpu_time()

    def _cause(self) -> Flight | None:
        """What is happening now, and so ends a wait: a message's arrival, or a device's call."""
        if (arriving := self.transfers.arriving) is not None:
            return Flight(self.turns.now, arriving.latecomer)
        holder = self.turns.holder
        return Flight(holder.clock, holder.as_latecomer()) if holder else None

    def _cut_short(self, seat: Seat, wait: Wait) -> None:
        """Book a wait that a stop or a deadlock has ended."""
        now, operations = self.turns.now, list(wait.operations)
        for operation in operations:
            if (flight := seat.flights.get(operation)) is not None:
                seat.follow(flight, operation.call, now)
        if wait.error is not None and (cause := self._cause()) is not None:
            seat.wait_until(cause.began, operations[0].call, cause.latecomer)
        seat.wait_until(now, operations[0].call)

    # Things going wrong

    def _inject(
        self, fault: faults.Event, seat: Seat, call: CallRecord, leaves: list[Any] | None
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

    def _is_polling(self, seat: Seat, call: CallRecord) -> bool:
        """Keep a member whose clock stands still from starving those that are due later."""
        if call.started:  # the limit on open operations ends a loop of these
            _note_progress(seat)
            return False
        if seat.allowance:
            seat.allowance -= 1
            return False
        seat.timeless += 1
        if seat.timeless % _POLLING:
            return False
        is_stuck = not self.turns.let_the_future_in(seat) and seat.timeless >= _SPINNING
        is_late = time.monotonic() - self._began > self._step.timeout
        if is_stuck and is_late and not self._step.stopped:
            self._expire()
        return True

    def _expire(self) -> None:
        with self.turns.lock:
            self.turns.now = min(self.turns.deadline, self._world.now + self._step.timeout)
        self._step.expire()

    def _standstill(self) -> None:
        step = self._step
        if step.timeout < math.inf:
            self._expire()
            return
        rows = [(rank, ("hangs for ever", "")) for rank in self.turns.ready] + step.blocked()
        step.stop(
            DeadlockError(
                f"{step.topology.listing(self.turns.ready)} will never go on\n"
                f"{step.topology.table(sorted(rows))}\n"
                "On real devices this step would hang. Give it a timeout."
            )
        )


def _note_progress(seat: Seat) -> None:
    """A device that was polling has got somewhere, and need no longer let others overtake it."""
    seat.paused = 0.0
    if seat.misses:
        if max(seat.misses.values()) >= _MISSES:
            seat.yields_until = 0.0
        seat.misses.clear()


def _require_rate(amount: float, name: str, rate: float | None, example: str) -> None:
    if amount and rate is None:
        raise InvalidArgumentError(
            f"work({name}={amount:g}) cannot be timed, because the cluster has no such rate. "
            f"Give it one, as in {example}."
        )
