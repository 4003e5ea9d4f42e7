"""The backend whose device threads take turns."""

from collections.abc import Callable
from functools import partial

from parallel_device.rules.topology import Topology
from parallel_device.runtime.step import Step
from parallel_device.runtime.threads import ThreadBackend
from parallel_device.simulation.virtual_time import VirtualTime, World
from parallel_device.simulation.watchdog import LOOK_EVERY, Watchdog


class SimulatedBackend(ThreadBackend):
    """Real threads, of which only one runs at a time."""

    def __init__(
        self,
        topology: Topology,
        blas_threads: int | None,
        initializer: Callable[[], object] | None,
        world: World,
        watchdog: float,
    ) -> None:
        super().__init__(topology, blas_threads, initializer)
        self._world = world
        self._watchdog = watchdog

    def launch(self, step: Step) -> None:
        self._fill_gaps()
        pace = self._make_pace(step)
        for seat in pace.turns.seats:
            thread = self._threads[seat.member.rank]
            job = self._job(thread, seat.member)
            seat.start = partial(thread.post, partial(pace.run, seat, job))
        with step.lock:
            step.pace = pace
            if step.stopped:  # just now, before there was a pace to tell
                pace.on_stop()

    def wait(self, step: Step) -> None:
        pace = step.pace
        if not isinstance(pace, VirtualTime):
            return  # the launch failed, and nobody runs
        turns = pace.turns
        if not turns.has_begun:
            # On a worker, where Ctrl-C cannot cut it short. A second call would do nothing.
            self._threads[0].post(turns.begin)
        watchdog = self._make_watchdog(step, pace)
        while not turns.is_over:
            if not turns.finished.wait(LOOK_EVERY):
                watchdog.look()
        pace.close()
        if step.stopped:
            self._retire_abandoned(step)

    def _make_pace(self, step: Step) -> VirtualTime:
        return VirtualTime(self._world, step)

    def _make_watchdog(self, step: Step, pace: VirtualTime) -> Watchdog:
        return Watchdog(step, pace.turns, self._watchdog)
