"""The simulator on which one trial runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from parallel_device.rules.foreign import Library
from parallel_device.runtime.backend import Backend
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.step import Step
from parallel_device.simulation.backend import SimulatedBackend
from parallel_device.simulation.faults import Faults
from parallel_device.simulation.simulator import Simulator
from parallel_device.simulation.virtual_time import VirtualTime
from parallel_device.simulation.world import World
from parallel_device.stress.clocks import LateClock, StressClock
from parallel_device.stress.observations import Observations
from parallel_device.stress.trial import HOST


class StressDevice(Simulator):
    """A simulator whose every choice is the controller's."""

    def __init__(self, seen: Observations) -> None:
        self._seen = seen
        devices = seen.trial.devices
        layout = devices if isinstance(devices, int) else dict(devices)
        # The exploration watches the real time, for all its runs.
        super().__init__(layout, seed=seen.trial.seed, watchdog=None)

    def _open_backend(
        self, blas_threads: int | None, initializer: Callable[[], object] | None
    ) -> Backend:
        self._world = World(
            self._topology, None, self._seen.controller, Faults((), self._topology), False
        )
        backend = _Backend(self._topology, blas_threads, initializer, self._world, self._watchdog)
        backend.seen = self._seen
        return backend

    @functools.wraps(Simulator.save)
    def save(self, *args: Any, **options: Any) -> None:
        __tracebackhide__ = True
        self._may_fail("save")
        super().save(*args, **options)

    @functools.wraps(Simulator.load)
    def load(self, *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        self._may_fail("load")
        return super().load(*args, **options)

    def _may_fail(self, call: str) -> None:
        self._seen.pass_point(HOST, call, stacks.caller())


class _Backend(SimulatedBackend):
    is_under_stress = True
    seen: Observations

    def place(self, components: Sequence[Any], library: Library | None) -> tuple[Any, ...]:
        placed = super().place(components, library)
        self.seen.writes.note_tensor(placed)
        return placed

    def commit(self, step: Step) -> None:
        self.seen.writes.note_variables(step)
        super().commit(step)

    def close(self) -> None:
        super().close()
        self.seen.writes.close()

    def _make_clock(self, step: Step) -> VirtualTime:
        clock = LateClock if self.seen.trial.late else StressClock
        return clock(self._world, step, self.seen)
