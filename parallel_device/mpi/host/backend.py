"""The backend whose devices are MPI processes."""

import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any

import numpy as np

from device_thread.errors import InvalidArgumentError, ParallelDeviceError, UnavailableError
from parallel_device.host.tensors.tensor import ParallelTensor
from parallel_device.host.tensors.variable import Variable
from parallel_device.mpi.host.job import Job
from parallel_device.mpi.host.launching import Launch
from parallel_device.mpi.host.proxy import Proxy
from parallel_device.mpi.host.transport import MpiTransport
from parallel_device.mpi.wire.handles import Handle
from parallel_device.mpi.wire.packing import unpack
from parallel_device.rules.leaves import read_only
from parallel_device.rules.topology import Topology
from parallel_device.runtime.backend import Result
from parallel_device.runtime.call import current_member
from parallel_device.runtime.clock import REAL_CLOCK
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.step import Step
from parallel_device.runtime.threads import ThreadBackend


class _Coordinator(partial[Any]):
    """A step's function that runs on the proxies."""


class MpiBackend(ThreadBackend):
    """Each thread is a worker's proxy. The fields belong to the first request in the sequence."""

    def __init__(
        self,
        topology: Topology,
        launch: Launch,
        setup: tuple[Any, ...],
        initializer: Callable[[], object] | None,
    ) -> None:
        self._start = partial(Job, launch, topology, setup)
        self._count = launch.count
        self._remote_initializer = initializer
        self._restarting = False  # it stays set if a restart fails, or is interrupted
        self._begin_job()
        # Each variable's job and key. Proxies add to it atomically.
        self._variables: weakref.WeakKeyDictionary[Variable, tuple[Job, int]]
        self._variables = weakref.WeakKeyDictionary()
        super().__init__(topology, None, None)

    def launch(self, step: Step) -> None:
        tasks = [member.task for member in step.members if member.task is not None]
        coordinated = isinstance(tasks[0][1], _Coordinator)
        step.transport = MpiTransport(
            self._job_now, self._committed, self._abandoned, not coordinated
        )
        step.use_clock(REAL_CLOCK)  # even in a trace, since workers record their own waits
        for member, (context, *task) in zip(
            [] if coordinated else step.members, tasks, strict=False
        ):
            member.task = context, self._call, (tuple(task), step.keeps_results), {}
        super().launch(step)

    def wait(self, step: Step) -> None:
        super().wait(step)
        transport = step.transport
        if step.stopped and isinstance(transport, MpiTransport):
            for member in step.members:
                if member.stack is not None:
                    member.stack = transport.stacks.get(member.rank, ())
                if member.abandoned:
                    self._abandoned[member.rank] = transport.serial
                    transport.job.channels[member.rank].post("abandon", transport.serial)

    def commit(self, step: Step) -> None:
        # Workers hear of it with the next step, which every read of a variable is.
        if isinstance(step.transport, MpiTransport) and step.transport.can_assign:
            self._committed = step.transport.serial

    def place(self, components: Sequence[Any]) -> tuple[Any, ...]:
        self._require_workers()
        return tuple(self._handle(rank, component) for rank, component in enumerate(components))

    def fetch(self, held: tuple[Any, ...]) -> tuple[Any, ...]:
        handles = [each for each in held if type(each) is Handle]
        job = self._job_now
        with ExitStack() as stack:
            asked = []
            for handle in handles:
                assert handle.job is not None
                if handle.job is not job:
                    handle.job.require_alive()  # a restart has ended it
                if handle.local is None:
                    asked.append((handle, stack.enter_context(job.conversation(handle.rank))))
                    asked[-1][1].say("fetch", handle.key)
            for handle, worker in asked:
                handle.local = read_only(unpack(worker.hear()[1]))
        return tuple(each.local if type(each) is Handle else each for each in held)

    def coordinator(self, fn: Callable[[], Result]) -> Callable[[], Result]:
        return _Coordinator(fn)

    def delegate(self, fn: Callable[..., Result], *args: Any) -> Result:
        result: Result = self._call((fn, args, {}), False)
        return result

    def is_alive(self) -> bool:
        """Whether every worker answers."""
        try:
            self._require_workers()
            with ExitStack() as stack:
                ranks = range(self._count)
                workers = [stack.enter_context(self._job_now.conversation(r)) for r in ranks]
                for worker in workers:
                    worker.say("ping")
                return all(worker.hear() for worker in workers)
        except ParallelDeviceError:
            return False

    def restart(self) -> None:
        """Replace the job. The caller is first in the sequence."""
        self._restarting = True
        self._job_now.close(for_restart=True)
        self._begin_job()
        self._restarting = False

    def close(self) -> None:
        try:
            self._job_now.close()  # first, since that frees any proxy that was left behind
        finally:
            super().close()

    def signal_close(self) -> None:
        if self._threads:  # still open
            self._job_now.signal_close()
        super().signal_close()

    def _begin_job(self) -> None:
        self._job_now = self._start()
        self._committed, self._abandoned = 0, [0] * self._count  # as in `History`
        # The workers' threads that have run the initializer. Each proxy adds its own atomically.
        self._ready: set[tuple[int, int]] = set()

    def _require_workers(self) -> None:
        if self._restarting:
            raise UnavailableError(
                "the MpiDevice has no workers, because its restart has not finished. "
                "Call device.restart() again."
            )

    def _call(self, task: tuple[Any, ...], keeps_result: bool) -> Any:
        self._require_workers()
        member = current_member("a step")
        transport = member.step.transport
        assert isinstance(transport, MpiTransport)
        proxy = Proxy(member, transport, self._variable_key)
        ready, thread = self._ready, (member.rank, transport.histories[member.rank].abandoned)
        initializer = None if thread in ready else self._remote_initializer
        try:
            return proxy.call(task, keeps_result, initializer)
        except Exception as error:
            if error is not member.error:  # it arose here, and not in the worker
                _drop_foreign_frames(error)
            raise
        finally:
            if proxy.initialized:
                ready.add(thread)

    def _handle(self, rank: int, component: Any) -> Any:
        if type(component) is ParallelTensor:
            raise InvalidArgumentError(
                "a tensor of an MpiDevice cannot hold another device's tensor, since it would "
                "have to cross processes. Unpack or concatenate it first."
            )
        if type(component) is not np.ndarray:
            return component
        handle = Handle(component.shape, component.dtype, rank, next(self._job_now.numbers))
        handle.job, handle.local = self._job_now, component  # it is sent when a step first needs it
        return handle

    def _variable_key(self, variable: Variable) -> int:
        fresh = self._job_now, next(self._job_now.numbers)
        entry = job, key = self._variables.setdefault(variable, fresh)
        if entry is fresh:
            weakref.finalize(variable, _free_everywhere, job, key)
        job.require_alive()
        return key


def _drop_foreign_frames(error: BaseException) -> None:
    """Keep the user's frames and ours, or a line of the pickler's would be taken for the place."""
    head = None
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if stacks.is_ours(file) or not (stacks.is_installed(file) or file.startswith("<frozen ")):
            head = TracebackType(head, frame, frame.f_lasti, line)
    BaseException.with_traceback(error, head)


def _free_everywhere(job: Job, key: int) -> None:
    for freed in job.freed:
        freed.append(key)
