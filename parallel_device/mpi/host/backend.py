"""The backend whose devices are MPI processes."""

import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import Any

import numpy as np

from device_thread.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    ParallelDeviceError,
    UnavailableError,
)
from parallel_device.host.tensors.tensor import ParallelTensor
from parallel_device.host.tensors.variable import Variable
from parallel_device.mpi.host.job import Job
from parallel_device.mpi.host.launching import Launch
from parallel_device.mpi.host.proxy import Proxy
from parallel_device.mpi.host.remote_step import RemoteStep
from parallel_device.mpi.host.shipping import Cargo
from parallel_device.mpi.wire.handles import Handle
from parallel_device.mpi.wire.packing import unpack
from parallel_device.mpi.wire.requests import History, Surroundings
from parallel_device.mpi.worker import store
from parallel_device.rules.foreign import Library
from parallel_device.rules.leaves import read_only
from parallel_device.rules.topology import Topology
from parallel_device.runtime.backend import Result
from parallel_device.runtime.call import current_member
from parallel_device.runtime.clock import REAL_CLOCK
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.step import Step
from parallel_device.runtime.threads import ThreadBackend

_TASK = "the function or an argument"
_STUCK_ADVICE = " If it is busy, or inside mpi4py, call device.restart() and load a checkpoint."


class _Coordinator(partial[Any]):
    """A step's function that runs on the proxies."""


@dataclass
class _Assignment:
    """What the proxies of one step share, and each finds among its member's features."""

    remote: RemoteStep
    surroundings: Surroundings
    is_coordinated: bool
    initializer: Cargo | None
    tasks: dict[object, Cargo] = field(default_factory=dict)  # by function; each use is atomic
    sent: dict[int, Cargo] = field(default_factory=dict)  # by rank, the task that its worker has


class MpiBackend(ThreadBackend):
    """Each thread is a worker's proxy. The fields belong to the first request in the sequence."""

    is_local = False

    # As in `History`:
    _serial: int
    _committed: int
    _abandoned: list[int]
    _failed: int
    _failures: int

    def __init__(
        self,
        topology: Topology,
        launch: Launch,
        setup: tuple[Any, ...],
        initializer: Callable[[], object] | None,
    ) -> None:
        self._start = partial(Job, launch, topology, setup)
        self._topology, self._count = topology, launch.count
        self._remote_initializer = initializer
        self._restarting = False  # it stays set if a restart fails, or is interrupted
        self._begin_job()
        # Each variable's job and key. Proxies add to it atomically.
        self._variables: weakref.WeakKeyDictionary[Variable, tuple[Job, int]]
        self._variables = weakref.WeakKeyDictionary()
        super().__init__(topology, None, None)

    def launch(self, step: Step) -> None:
        job, tasks = self._job_now, [m.task for m in step.members if m.task is not None]
        context, fn = tasks[0][:2]
        self._serial = next(job.numbers)
        remote = RemoteStep(step, job, list(map(self._history, range(self._count))))
        initializer = self._remote_initializer and self._cargo(
            remote, [self._remote_initializer], "the initializer"
        )
        is_coordinated = isinstance(fn, _Coordinator)
        shared = _Assignment(remote, context.run(job.survey.take), is_coordinated, initializer)
        step.stuck_advice = _STUCK_ADVICE
        step.use_clock(REAL_CLOCK)  # even in a trace, since workers record their own waits
        cargo = self._cargo(remote, [task[1:] for task in tasks], _TASK)
        for member, task in zip(step.members, tasks, strict=True):
            member.features[_Assignment] = shared
            if not is_coordinated:
                member.task = task[0], self._call, (cargo, None), {}
        super().launch(step)

    def wait(self, step: Step) -> None:
        super().wait(step)
        shared = step.members[0].features.get(_Assignment)
        if shared is None or not (step.stopped or shared.is_coordinated):
            return
        _take_stacks(step, shared.remote)
        for member in step.members:
            if member.abandoned:
                self._abandoned[member.rank] = self._serial
        if not shared.is_coordinated and self._failed != self._serial:
            self._failed, self._failures = self._serial, self._failures + 1
        next_serial = next(self._job_now.numbers)  # so that the workers let go of this step's task
        for rank, channel in enumerate(self._job_now.channels):
            channel.post("catch_up", 0, self._history(rank)._replace(current=next_serial))

    def commit(self, step: Step) -> None:
        # Workers hear of it with the next step, which every read of a variable is.
        if not step.members[0].features[_Assignment].is_coordinated:
            self._committed = self._serial

    def place(self, components: Sequence[Any], library: Library | None) -> tuple[Any, ...]:
        self._require_workers()
        return tuple(self._handle(rank, each, library) for rank, each in enumerate(components))

    def fetch(self, held: tuple[Any, ...]) -> tuple[Any, ...]:
        handles = [each for each in held if type(each) is Handle]
        job = self._job_now
        job.require_ours()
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
        member = current_member("a step")
        shared: _Assignment = member.features[_Assignment]
        task = shared.tasks.setdefault(id(fn), self._cargo(shared.remote, [(fn, (), {})], _TASK))
        is_there, shared.sent[member.rank] = shared.sent.get(member.rank) is task, task
        chunk = self._cargo(shared.remote, [args], "a chunk or task")
        result: Result = self._call(None if is_there else task, chunk)
        return result

    def is_alive(self) -> bool:
        """Whether every worker answers."""
        self._job_now.require_ours()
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
        self._serial = self._committed = self._failed = self._failures = 0
        self._abandoned = [0] * self._count
        # The workers' threads that have run the initializer. Each proxy adds its own atomically.
        self._ready: set[tuple[int, int]] = set()

    def _history(self, rank: int) -> History:
        abandoned = self._abandoned[rank]
        return History(self._serial, self._committed, abandoned, self._failed, self._failures)

    def _cargo(self, remote: RemoteStep, values: Sequence[Any], what: str) -> Cargo:
        return Cargo(values, what, self._topology, partial(self._reduce_variable, remote))

    def _require_workers(self) -> None:
        self._job_now.require_ours()
        if self._restarting:
            raise UnavailableError(
                "the MpiDevice has no workers, because its restart has not finished. "
                "Call device.restart() again."
            )

    def _call(self, task: Cargo | None, chunk: Cargo | None) -> Any:
        self._require_workers()
        member = current_member("a step")
        shared: _Assignment = member.features[_Assignment]
        proxy = Proxy(member, shared.remote, shared.surroundings)
        ready, thread = self._ready, (member.rank, shared.remote.histories[member.rank].abandoned)
        try:
            return proxy.call(None if thread in ready else shared.initializer, task, chunk)
        except Exception as error:
            if error is not member.error:  # it arose here, and not in the worker
                _drop_foreign_frames(error)
            raise
        finally:
            if proxy.initialized:
                ready.add(thread)

    def _handle(self, rank: int, component: Any, library: Library | None) -> Any:
        if type(component) is ParallelTensor:
            raise InvalidArgumentError(
                "a tensor of an MpiDevice cannot hold another device's tensor, since it would "
                "have to cross processes. Unpack or concatenate it first."
            )
        if type(component) is not np.ndarray:
            return component
        handle = Handle(
            component.shape, component.dtype, rank, next(self._job_now.numbers), library
        )
        handle.job, handle.local = self._job_now, component  # it is sent when a step first needs it
        return handle

    def _reduce_variable(self, remote: RemoteStep, variable: Variable) -> Any:
        fresh = self._job_now, next(self._job_now.numbers)
        entry = job, key = self._variables.setdefault(variable, fresh)
        if entry is fresh:
            weakref.finalize(variable, _free_everywhere, job, key)
        job.require_alive()
        restriction = current_member("a step").restriction
        must_agree = restriction is not None and restriction.any_device
        return store.variable, (key, must_agree and remote.differs(key))


def _take_stacks(step: Step, remote: RemoteStep) -> None:
    """After a timeout or Ctrl-C, say where the devices were, and not where their proxies were."""
    running = [member for member in step.members if member.stack is not None]
    for member in running:
        member.stack = remote.stacks.get(member.rank, ())
    late = [member.rank for member in running if member.stack is not None]
    for _, error in step.errors:
        if late and type(error) is DeadlineExceededError:
            error.args = (step.overdue(late),)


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
