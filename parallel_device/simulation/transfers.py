"""Putting collectives and messages on the network, and completing them when they are across."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

from parallel_device.rules.arrays import Jobs
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures.records import CallRecord, Way
from parallel_device.runtime.matching.matcher import LocalMatcher
from parallel_device.runtime.matching.messages import Message
from parallel_device.runtime.matching.transport import Transport
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Step
from parallel_device.runtime.tracing.tracer import tracer_of
from parallel_device.simulation import faults
from parallel_device.simulation.accounts import SiteTotals
from parallel_device.simulation.loans import Loans
from parallel_device.simulation.paths import Leg
from parallel_device.simulation.phantoms import carrying
from parallel_device.simulation.phantoms.phantom import Phantom
from parallel_device.simulation.plans import FREE
from parallel_device.simulation.seats import Flight, Seat
from parallel_device.simulation.turns import Turns
from parallel_device.simulation.world import World

_Ends: TypeAlias = tuple[int, int]
"""The ranks that a message is from and to."""


class Transfers(Transport):
    """The transport of one simulated step. Only the member that has the turn changes it."""

    workers = 1
    is_eager = True  # a transfer can be planned only once its results are known

    def __init__(self, world: World, step: Step, turns: Turns) -> None:
        self._world = world
        self._step = step
        self._turns = turns
        self._seats = turns.seats
        self._messages: dict[Message, tuple[Flight, list[Phantom]]] = {}  # until they are received
        self._on_their_way: dict[_Ends, deque[tuple[Message, Flight]]] = defaultdict(deque)
        self._is_traced = tracer_of(step) is not None
        self.loans = Loans()
        self.started: dict[CallRecord, Leg] = {}  # what led up to collectives, until they match
        self.arriving: Flight | None = None  # of the message that is being handed to the mailboxes

    def apply(self, group: Group, offers: Sequence[Offer]) -> Jobs:
        self.loans.before_collective(offers)
        if len(offers) < group.size:
            return self._world.alike_results.perform(group, offers)
        return super().apply(group, offers)

    def deliver(
        self, group: Group, offers: Sequence[Offer], operations: Sequence[Operation[Any]]
    ) -> bool:
        world, planner = self._world, None if operations[0].error else self._world.planner
        if self._step.stopped:
            return True
        plan = planner.collective(group, offers) if planner else FREE
        has_phantoms = any(type(leaf) is Phantom for offer in offers for leaf in offer.leaves)
        for offer, operation in zip(offers, operations, strict=True):
            world.accounts.site(operation.call).count(plan)
            if has_phantoms:
                operation.result, new = carrying.copied(operation.result, offer.out)
                offer.result = None  # it may be another member's own phantom
                carrying.hold_for(operation, new, world.memories[operation.call.rank])
        seats, calls = [self._seats[rank] for rank in group.running], [o.call for o in operations]
        started = [self.started.pop(call, None) for call in calls]
        times = [
            seat.clock if leg is None else leg.until
            for seat, leg in zip(seats, started, strict=True)
        ]
        last = times.index(max(times))
        flight = Flight(times[last], started[last] or seats[last].as_latecomer(), plan=plan)
        self.loans.after_collective(offers)
        self._step.set_under_way(operations)
        with self._turns.lock:
            self._board(flight, operations)
            self._take_off(
                flight, world.accounts.site(calls[0]), seats, partial(self._land, flight)
            )
        return False

    def dispatch(self, message: Message) -> None:
        world, planner, seat = self._world, self._world.planner, self._seats[message.source]
        plan = planner.message(seat.rank, message.to, message.nbytes) if planner else FREE
        flight = Flight(seat.clock, seat.as_latecomer(), plan=plan)
        message.value, phantoms = carrying.copied(message.value)
        self._messages[message] = flight, phantoms
        site, on_end = world.accounts.site(message.call), partial(self._land, flight)
        site.count(plan)
        if self._is_traced:
            message.call.way = Way(seat.rank, seat.clock, message.to, message.nbytes)
        if plan.phases and not self._step.stopped:
            seat.timeless = 0  # a burst of sends is no polling: the buffer's limit ends it
            seat.allowance += 2 * message.call.started
            message.is_on_its_way = True
            self._seats[message.to].note_incoming(1, self._turns.now)
            self._on_their_way[seat.rank, message.to].append((message, flight))
            on_end = partial(self._land_message, message, flight)
        with self._turns.lock:
            self._take_off(flight, site, [seat, self._seats[message.to]], on_end)

    def deliver_message(self, message: Message, to: Operation[Any], is_taken: bool) -> bool:
        seat, (flight, phantoms) = self._seats[message.to], self._messages[message]
        self._world.accounts.site(to.call).count(FREE)
        to.call.way = message.call.way
        if is_taken:
            del self._messages[message]
            carrying.hold_for(to, phantoms, seat.meter.memory)
        else:  # a probe sees a message as soon as it has set out
            flight = Flight(flight.began, flight.latecomer, flight.began)
        is_there = flight.ended is not None or self._step.stopped
        if not is_there:
            self._step.set_under_way([to])
        with self._turns.lock:
            self._board(flight, [to])
            if is_there and seat is self._turns.holder and self.arriving is None:
                seat.landed = flight, to.call
                seat.catch_up()
        return is_there

    def close(self) -> None:
        """Drop all that was under way. Its calls lead back here, and would make a cycle."""
        self._messages, self.started, self.loans = {}, {}, Loans()
        self._on_their_way.clear()

    def _arrive(self, ends: _Ends, latest: Flight) -> None:
        """Tell the mailboxes of the messages between two devices that have all landed by now."""
        queue, matcher = self._on_their_way[ends], cast(LocalMatcher, self._step.matcher)
        self.arriving = latest
        while queue and queue[0][1].ended is not None:
            message, flight = queue.popleft()
            if message in self._messages:  # it may have been held up behind the latest
                flight.ended = latest.ended
            matcher.mailboxes.arrive(message)
        self.arriving = None

    # The rest runs under the turns' lock.

    def _board(self, flight: Flight, operations: Sequence[Operation[Any]]) -> None:
        """Have the flight's end complete these operations, unless it is past."""
        if flight.ended is None:
            flight.operations = operations
        for operation in operations:
            seat = self._seats[operation.call.rank]
            seat.flights[operation] = flight
            if operation.call.started and flight.plan.phases:
                seat.allowance += 2  # for a `wait_any` and a `wait`
            if operation.call.started and flight.ended is None:
                seat.in_background.start(self._turns.now)

    def _take_off(
        self, flight: Flight, site: SiteTotals, seats: list[Seat], on_end: Callable[[float], None]
    ) -> None:
        world, turns = self._world, self._turns
        if not flight.plan.phases or self._step.stopped:
            on_end(flight.began)
        else:
            world.accounts.add_traffic(flight.plan, site)
            for seat in seats if world.slow_links else ():
                world.faults.felt(faults.SlowLink, seat.rank)
            turns.network.start(flight.plan.phases, flight.began, on_end)
        if world.measured and turns.holder is not None:  # the network's work is not the device's
            turns.holder.cpu_mark = turns.holder.cpu_time()

    def _land(self, flight: Flight, at: float) -> None:
        operations, flight.operations, flight.ended = flight.operations, (), at
        for operation in operations:
            if operation.call.started:
                self._seats[operation.call.rank].in_background.stop(at)
        if operations:
            self._turns.call_soon(partial(self._step.complete, operations))

    def _land_message(self, message: Message, flight: Flight, at: float) -> None:
        self._land(flight, at)
        self._seats[message.to].note_incoming(-1, at)
        if message.call.way is not None:
            message.call.way.arrived = at
        self._turns.call_soon(partial(self._arrive, (message.source, message.to), flight))
