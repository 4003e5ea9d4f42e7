"""What the soak does to a run on real threads."""

import contextlib
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from device_thread import DeviceThread
from device_thread.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    MismatchError,
)
from parallel_device import ParallelDevice, all_reduce
from parallel_device.runtime.backend import Backend
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.observer import Observer
from parallel_device.runtime.step import Step, this_thread
from parallel_device.runtime.threads import ThreadBackend
from parallel_device.stress.checking import lets_out
from parallel_device.stress.trial import Layout

CANCEL, TIMEOUT, RIVAL = "a cancellation", "a timeout", "a second host"
DISTURBANCES = ("random delays", CANCEL, TIMEOUT, RIVAL)
_DELAYS_A_RUN = 20  # on average, so that a long program is not slowed without bound
_MAX_DELAY = 0.001


class Disturbance(Observer):
    """Delays devices at random, and may stop the step at one of a calm run's `points`."""

    def __init__(self, kind: str, points: int, seed: int) -> None:
        self.kind = kind
        self.points = itertools.count()  # devices share it and `_random`; each use is atomic
        self.injected: type[Exception] | None = None  # set by the one device that draws the target
        self._random = random.Random(seed)
        self._chance = min(0.5, _DELAYS_A_RUN / points) if points else 0
        self._target = self._random.randrange(max(points, 1))

    def explains(self, error: BaseException) -> bool:
        """Whether `error` is the injected one, or came of it."""
        # Steps that wait behind one that timed out are cancelled.
        kinds = (self.injected, CancelledError) if self.injected else ()
        return lets_out(error, *kinds)

    def on_checkpoint(self, call: CallRecord, leaves: list[Any] | None) -> None:
        self._disturb()

    def on_return(self, rank: int, error: BaseException | None) -> None:
        self._disturb()

    def _disturb(self) -> None:
        assert this_thread.member is not None
        step = this_thread.member.step
        if self._random.random() < self._chance:
            time.sleep(self._random.random() * _MAX_DELAY)
        if next(self.points) != self._target:
            return
        if self.kind == CANCEL:
            self.injected = CancelledError
            step.stop()
        elif self.kind == TIMEOUT:
            self.injected = DeadlineExceededError
            step.expire(f"{step.title} was given a timeout by the soak")


class _Backend(ThreadBackend):
    is_under_stress = True
    observer: Observer

    def launch(self, step: Step) -> None:
        step.observers += (self.observer,)
        super().launch(step)


class DisturbedDevice(ParallelDevice):
    """Real threads, with a disturbance in every step."""

    def __init__(self, layout: Layout, observer: Observer) -> None:
        self._observer = observer
        super().__init__(layout if isinstance(layout, int) else dict(layout), seed=0)

    def _open_backend(
        self, blas_threads: int | None, initializer: Callable[[], object] | None
    ) -> Backend:
        backend = _Backend(self._topology, blas_threads, initializer)
        backend.observer = self._observer
        return backend


@contextlib.contextmanager
def second_host(device: ParallelDevice) -> Iterator[None]:
    """Run steps from another thread. They take no step number, so `rng()` is as it was."""
    done = threading.Event()

    def compete() -> None:
        # The program may close the device, or fail a step that ours waits behind.
        with contextlib.suppress(FailedPreconditionError, CancelledError):
            while not done.wait(_MAX_DELAY):
                sums = device.collect(all_reduce, 1, step_id=0)
                if sums != [len(device)] * len(device):
                    raise MismatchError(f"a second host's all_reduce(1) gave {sums}")

    with contextlib.closing(DeviceThread("second host")) as thread:
        thread.start_execute(compete)
        try:
            yield
        finally:
            done.set()
            thread.join()
