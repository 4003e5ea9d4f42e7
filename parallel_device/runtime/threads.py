"""The backend that gives each device a real thread."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Collection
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
        self._blas_threads = blas_threads
        self._setters: dict[str, blas.Setter] = {}  # of the limits that all its threads have set
        self._modules = 0  # how many there were when it last looked for new libraries
        self._threads: dict[int, DeviceThread] = {}  # by rank; an abandoned thread leaves a gap
        self._initialized: set[DeviceThread] = set()  # each adds itself, atomically
        try:
            if blas_threads is not None:
                blas.limit.request(self, blas_threads)
            self._prepare_threads()
        except BaseException:
            self.close()
            raise

    def launch(self, step: Step) -> None:
        self._prepare_threads()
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

    def _prepare_threads(self) -> None:
        """See that each device has a thread, on which the loaded libraries are limited."""
        if self._blas_threads is not None and self._modules != len(sys.modules):
            modules, setters = len(sys.modules), blas.limit.follow_imports()
            # Only the new ones, since device code may have changed the others on purpose.
            new = [setter for name, setter in setters.items() if name not in self._setters]
            for thread in self._threads.values():
                self._limit(thread, new)
            self._modules, self._setters = modules, setters
        if len(self._threads) == len(self._names):
            return
        for rank, name in enumerate(self._names):
            if rank not in self._threads:
                thread = DeviceThread(name)
                self._limit(thread, self._setters.values())
                self._threads[rank] = thread

    def _limit(self, thread: DeviceThread, setters: Collection[blas.Setter]) -> None:
        if setters and self._blas_threads is not None:
            thread.post(partial(blas.limit_this_thread, setters, self._blas_threads))

    def _retire_abandoned(self, step: Step) -> None:
        for member in step.members:
            thread = self._threads.pop(member.rank, None) if member.abandoned else None
            if thread is not None:
                logger.warning("abandoned the thread of {} in {}", thread.name, step.title)
                self._initialized.discard(thread)
                thread.close(timeout=0)
        # Failing to replace one must not mask the step's error. The next launch tries again.
        with contextlib.suppress(UnavailableError):
            self._prepare_threads()

    def _initialize(self, thread: DeviceThread) -> None:
        if self._initializer is not None:
            self._initializer()
        self._initialized.add(thread)
