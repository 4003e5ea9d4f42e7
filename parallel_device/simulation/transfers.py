"""Putting collectives and messages on the network, and completing them when they are across."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.matching.messages import Message
from parallel_device.runtime.matching.transport import Transport
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Step
from parallel_device.simulation import faults
from parallel_device.simulation.algorithms import Plan
from parallel_device.simulation.loans import Loans
from parallel_device.simulation.seats import Flight, Seat
from parallel_device.simulation.turns import Turns
from parallel_device.simulation.world import World


class Transfers(Transport):
    """The transport of one simulated step. Only the member that has the turn changes it."""

    workers = 1
    is_eager = True  # a transfer can be planned only once its results are known

    def __init__(self, world: World, step: Step, turns: Turns) -> None:
        self._world = world
        self._step = step
        self._turns = turns
        self._seats = turns.seats
        self._messages: dict[Message, Flight] = {}  # until they are received
        self.loans = Loans()
        self.started_at: dict[CallRecord, float] = {}  # of collectives, until they match

    def deliver(
        self, group: Group, offers: Sequence[Offer], operations: Sequence[Operation[Any]]
    ) -> bool:
        if self._step.stopped:
            return True
        planner = None if operations[0].error else self._world.planner
        plan = planner.collective(group, offers) if planner else []
        seats, calls = [self._seats[rank] for rank in group.ranks], [o.call for o in operations]
        times = [self.started_at.pop(c, seat.clock) for c, seat in zip(calls, seats, strict=True)]
        began = max(times)
        flight = Flight(began, seats[times.index(began)].as_latecomer(), is_free=_is_free(plan))
        has_written = any(offer.out is not None for offer in offers)
        for call in calls:
            self._world.accounts.count(call)
            if has_written:
                self.loans.forget(call)
        self._step.set_under_way(operations)
        with self._turns.lock:
            self._board(flight, operations)
            self._take_off(flight, plan, calls[0], seats)
        return False

    def dispatch(self, message: Message) -> None:
        seat, planner = self._seats[message.source], self._world.planner
        plan = planner.message(message.source, message.to, message.nbytes) if planner else []
        flight = Flight(seat.clock, seat.as_latecomer(), is_free=_is_free(plan))
        self._messages[message] = flight
        self._world.accounts.count(message.call)
        if not flight.is_free:
            seat.timeless = 0  # a burst of sends is no polling: the buffer's limit ends it
            seat.allowance += 2 * message.call.started
        with self._turns.lock:
            self._take_off(flight, plan, message.call, [seat, self._seats[message.to]])

    def deliver_message(self, message: Message, to: Operation[Any], is_taken: bool) -> bool:
        seat, flight = self._seats[message.to], self._messages[message]
        self._world.accounts.count(to.call)
        if is_taken:
            del self._messages[message]
        else:  # a probe sees a message as soon as it has set out
            flight = Flight(flight.began, flight.latecomer, flight.began)
        is_there = flight.ended is not None or self._step.stopped
        if not is_there:
            self._step.set_under_way([to])
        with self._turns.lock:
            self._board(flight, [to])
            if is_there and seat is self._turns.holder:
                seat.landed = flight, to.call
                seat.catch_up()
        return is_there

    def close(self) -> None:
        """Drop all that was under way. Its calls lead back here, and would make a cycle."""
        self._messages, self.started_at, self.loans = {}, {}, Loans()

    # The rest runs under the turns' lock.

    def _board(self, flight: Flight, operations: Sequence[Operation[Any]]) -> None:
        """Have the flight's end complete these operations, unless it is past."""
        if flight.ended is None:
            flight.operations = operations
        for operation in operations:
            seat = self._seats[operation.call.rank]
            seat.flights[operation] = flight
            if operation.call.started and not flight.is_free:
                seat.allowance += 2  # for a `wait_any` and a `wait`
            if operation.call.started and flight.ended is None:
                seat.in_background.start(self._turns.now)

    def _take_off(self, flight: Flight, plan: Plan, call: CallRecord, seats: list[Seat]) -> None:
        world, turns = self._world, self._turns
        if flight.is_free or self._step.stopped:
            self._land(flight, flight.began)
        else:
            world.accounts.add_traffic(plan, call)
            for seat in seats if world.slow_links else ():
                world.faults.felt(faults.SlowLink, seat.rank)
            turns.network.start(plan, flight.began, partial(self._land, flight))
        if turns.holder is not None:  # doing the network's work costs the device nothing
            turns.holder.cpu_mark = time.thread_time()

    def _land(self, flight: Flight, at: float) -> None:
        operations, flight.operations, flight.ended = flight.operations, (), at
        for operation in operations:
            if operation.call.started:
                self._seats[operation.call.rank].in_background.stop(at)
        if operations:
            self._turns.call_soon(partial(self._step.complete, operations))


def _is_free(plan: Plan) -> bool:
    return not any(len(phase.senders) for phase in plan)
