"""The backend that gives each device a real thread."""

import contextlib
import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from loguru import logger

from device_thread import DeviceThread, UnavailableError
from device_thread.thread import post_each
from parallel_device.rules import memory
from parallel_device.rules.topology import Topology
from parallel_device.runtime import blas
from parallel_device.runtime.backend import Backend
from parallel_device.runtime.step import Member, Step

# glibc hands freed memory back to the system once there is twice as much of it as the largest block
# freed so far. Until such a block, a loop over chunks would fault all its temporaries in anew each
# time round. This one is never touched, so it costs two system calls.
np.empty(16 << 20, np.uint8)


class ThreadBackend(Backend):
    """One `DeviceThread` a device. The fields belong to whoever runs a step."""

    def __init__(
        self, topology: Topology, blas_threads: int | None, initializer: Callable[[], object] | None
    ) -> None:
        self._names = topology.names
        self._initializer = initializer
        self._threads: dict[int, DeviceThread] = {}  # by rank; an abandoned thread leaves a gap
        self._initialized: set[DeviceThread] = set()  # each adds itself, atomically
        try:
            if blas_threads is not None:
                blas.limit.request(self, blas_threads)
            self._fill_gaps()
        except BaseException:
            self.close()
            raise

    def launch(self, step: Step) -> None:
        self._fill_gaps()
        threads = [self._threads[member.rank] for member in step.members]
        post_each(threads, list(map(self._job, threads, step.members)))

    def wait(self, step: Step) -> None:
        deadline = time.monotonic() + step.timeout
        while not step.over:
            now = time.monotonic()
            if now >= step.give_up_at:
                step.abandon(step.members)
            elif now >= deadline:
                deadline = math.inf
                step.expire()
            else:
                step.changed.wait(min(deadline, step.give_up_at) - now)
        if step.stopped:
            self._retire_abandoned(step)

    def close(self) -> None:
        threads = list(self._threads.values())
        self._threads.clear()
        self._initialized.clear()
        try:
            for thread in threads:
                thread.close()
        finally:
            blas.limit.release(self)
            memory.release()

    def signal_close(self) -> None:
        # Dropping a `DeviceThread` ends it. The BLAS limit needs a lock, so a worker releases it.
        for thread in list(self._threads.values())[:1]:
            thread.post(partial(blas.limit.release, self))
        self._threads.clear()
        self._initialized.clear()
        memory.release()

    def _job(self, thread: DeviceThread, member: Member) -> Callable[[], None]:
        if self._initializer is None or thread in self._initialized:
            return member.run
        return partial(member.run, partial(self._initialize, thread))

    def _fill_gaps(self) -> None:
        if len(self._threads) == len(self._names):
            return
        for rank, name in enumerate(self._names):
            if rank not in self._threads:
                thread = DeviceThread(name)
                thread.post(blas.limit.apply_to_this_thread)
                self._threads[rank] = thread

    def _retire_abandoned(self, step: Step) -> None:
        for member in step.members:
            thread = self._threads.pop(member.rank, None) if member.abandoned else None
            if thread is not None:
                logger.warning("abandoned the thread of {} in {}", thread.name, step.title)
                self._initialized.discard(thread)
                thread.close(timeout=0)
        # Failing to replace one must not mask the step's error. The next launch tries again.
        with contextlib.suppress(UnavailableError):
            self._fill_gaps()

    def _initialize(self, thread: DeviceThread) -> None:
        if self._initializer is not None:
            self._initializer()
        self._initialized.add(thread)
