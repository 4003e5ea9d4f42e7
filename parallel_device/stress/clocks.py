"""The clock of a step under stress, which tells the controller of every switching point."""

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from device_thread.errors import Cancelled, DeadlineExceededError
from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Step, this_thread
from parallel_device.simulation.seats import Flight, Seat
from parallel_device.simulation.virtual_time import VirtualTime
from parallel_device.simulation.world import World
from parallel_device.stress.lines import LineSwitcher
from parallel_device.stress.observations import Observations
from parallel_device.stress.referee import LateReferee

_POLLS = frozenset(("probe", "done", "cancel", "wait_any"))


class StressClock(VirtualTime):
    """On this one, a message arrives as it is sent."""

    def __init__(self, world: World, step: Step, seen: Observations) -> None:
        super().__init__(world, step)
        self._seen = seen
        self._lines = LineSwitcher(seen.home, self._between_lines) if seen.trial.lines else None
        if not seen.trial.buffered:
            self.transfers.buffer_messages = 0
        seen.calls.append([0] * len(step.members))
        seen.controller.begin_step()
        seen.writes.begin(step)
        seen.step = step

    def run(self, seat: Seat, job: Callable[[], None]) -> None:
        if self._lines is None:
            super().run(seat, job)
            return
        before = sys.gettrace()
        sys.settrace(self._lines)
        try:
            super().run(seat, job)
        finally:
            sys.settrace(before)

    def close(self) -> None:
        self._seen.writes.note_loan(self.transfers.loans.broken)
        super().close()
        self._lines = self._seen.step = None  # both lead back here
        self._seen.writes.check()

    def give_way(self, rank: int, sought: Hashable) -> None:
        super().give_way(rank, sought)
        # Schedules ignore the clock, so one that sleeps between polls could use up the timeout.
        if self.now(rank) - self._world.now > self._step.timeout / 2:
            self.turns.defer(self._seats[rank])

    def on_checkpoint(self, call: CallRecord, leaves: list[Any] | None) -> None:
        self._reach(call.rank, call.title, call.site)
        self._note_call(call)
        self._seen.pass_point(call.rank, call, call.site)
        super().on_checkpoint(call, leaves)

    def on_lend(self, call: CallRecord, offer: Offer) -> None:
        self._seen.lent_out |= offer.out is not None
        super().on_lend(call, offer)

    def on_call_end(self, call: CallRecord, error: BaseException | None) -> None:
        # Replay tokens count on a choice here, after every blocking receive.
        if call.name == "recv" and not call.started and error is None:
            self._pass_time(self._seats[call.rank], 0)

    def on_complete(self, operations: Sequence[Operation[Any]]) -> None:
        first = operations[0].call
        if first.rule and not operations[0].error:  # they are the members of one collective
            sites = [each.call.site for each in operations]
            if first.label is None and len({s and (s[0].co_filename, s[1]) for s in sites}) > 1:
                self._seen.crossed[first.name, frozenset(sites)] = None
            self._seen.writes.watch_results(operations)
        super().on_complete(operations)

    def on_return(self, rank: int, error: BaseException | None) -> None:
        self._seen.writes.look(rank, None)
        super().on_return(rank, error)

    def _between_lines(self, site: stacks.Site) -> None:
        member = this_thread.member
        if member is not None and not member.step.stopped:
            self._reach(member.rank, "", site)
            self._pass_time(self._seats[member.rank], 0)

    def _reach(self, rank: int, name: str, site: stacks.Site | None) -> None:
        seen, step = self._seen, self._step
        seen.writes.look(rank, (name, site))
        seen.controller.reach(rank, (name, site), unwinding=step.stopped)
        if seen.hang is None and seen.controller.points > seen.max_switches:
            seen.hang = f"passed max_switches={seen.max_switches:,}"
        if seen.hang is not None and not step.stopped:
            step.stop(DeadlineExceededError(f"the run {seen.hang}"))
            raise Cancelled

    def _note_call(self, call: CallRecord) -> None:
        seen, name, options = self._seen, call.name, call.options
        is_poll = name in _POLLS
        seen.sent |= name == "send"
        seen.has_choices |= is_poll or (name == "recv" and options["source"] is None)
        if call.rule or is_poll or "tag" in options:
            calls = seen.controller.calls
            seen.controller.calls = hash((calls, call.rank, name, *options.values()))


class LateClock(StressClock):
    """On this one, a referee says what has arrived, whenever that matters and no device can run."""

    def __init__(self, world: World, step: Step, seen: Observations) -> None:
        super().__init__(world, step, seen)
        referee = LateReferee(
            step, self.transfers, seen.controller, seen.trial.misses, self._pause, self._go_on
        )
        step.matcher = step.referee = self._referee = referee
        step.observers += (referee,)

    def _pause(self, rank: int) -> None:
        self._pass_time(self._seats[rank], math.inf)

    def _go_on(self, rank: int) -> None:
        self.turns.make_ready(self._seats[rank], self._seats[rank].clock)

    def _reach(self, rank: int, name: str, site: stacks.Site | None) -> None:
        super()._reach(rank, name, site)
        self._referee.note_point()

    def _cause(self) -> Flight | None:
        if self._referee.receiver is None:
            return super()._cause()
        seat = self._seats[self._referee.receiver]  # and not whoever happens to have the turn
        return Flight(seat.clock, seat.as_latecomer())

    def _standstill(self) -> None:
        if self._step.stopped:
            self._step.stop()  # which makes the devices ready, if its caller has yet to
        elif not self._referee.act():
            super()._standstill()
