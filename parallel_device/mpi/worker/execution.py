"""One function that a worker runs for the host."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from device_thread.errors import InvalidArgumentError, brief
from parallel_device.host.tensors.per_device import Kept
from parallel_device.host.tensors.tensor import ParallelTensor, localized
from parallel_device.mpi.peers.progress import Progress
from parallel_device.mpi.wire import memory_maps, portable
from parallel_device.mpi.wire.channel import Channel
from parallel_device.mpi.wire.handles import Handle
from parallel_device.mpi.wire.packing import Packed, pack
from parallel_device.mpi.wire.portable import Failure, RemoteCall
from parallel_device.mpi.wire.reports import Verdict
from parallel_device.mpi.wire.requests import Answer, RunRequest
from parallel_device.mpi.worker import store
from parallel_device.mpi.worker.rank_step import RankStep
from parallel_device.mpi.worker.watch import Watch
from parallel_device.rules import trees
from parallel_device.rules.foreign import library_of
from parallel_device.rules.leaves import UnfitLeafError, as_leaf, read_only
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.step import StepConfig
from parallel_device.runtime.tracing.events import Event, Recorder
from parallel_device.runtime.tracing.tracer import trace

_KEPT_BYTES = 4096  # a smaller result goes back with the answer, since it is likely to be read
_keys = itertools.count(-1, -1)


class Execution:
    """A step of one member. The device's thread runs it, and the channel's reader steers it."""

    def __init__(
        self,
        channel: Channel,
        progress: Progress,
        watch: Watch,
        config: StepConfig,
        number: int,
        request: RunRequest,
    ) -> None:
        self.number = number
        self.history = request.history
        self._host_has_stopped = False  # only ever set, by the reader
        self.warnings: list[str] = []  # the reader's until `run`, and then the device's
        self._say = partial(_say, channel, number)
        follow = partial(watch.follow, tell=partial(self._say, "waiting"))
        step = self.step = RankStep(config, self.history.current, progress, follow)
        step.id, step.origin = request.step_id, request.origin
        step.keeps_results = request.keeps_result
        [self.member] = step.members
        self.member.restriction = request.restriction
        self._recorders = [Recorder()] if request.traced else []
        if request.traced:
            trace(step, self._recorders, "")

    def run(
        self,
        request: RunRequest,
        task: store.Delivery,
        before_answer: Callable[["Execution"], None],
    ) -> None:
        """On the device's thread: call the function, and answer the host."""
        member, step = self.member, self.step
        began = step.clock.now(member.rank)
        member.task = contextvars.Context(), self._call, (request, task), {}
        member.run(request.initializer and partial(self._initialize, request))
        answer = Answer(member.result, None, self._events(began), warnings=self.warnings)
        if step.stopped:
            answer.failure = Failure.of(member, step.agreed())
        else:
            answer.report, answer.recent = step.report(), list(map(RemoteCall, member.recent))
        before_answer(self)
        step.dispose()
        self._say("done", answer)

    def stop(self, verdict: Verdict | None, agreed: Mapping[int, int]) -> None:
        """Cancel the member, and first tell the host where it is, unless it waits for others."""
        [stack] = stacks.of_threads([self.member.thread_id])
        self._say("stack", None if self.step.blocked_in else tuple(map(portable.site, stack)))
        self._host_has_stopped = True
        self.step.stop_for_host(verdict, agreed)

    def _initialize(self, request: RunRequest) -> None:
        assert request.initializer is not None
        store.Delivery(request.initializer).open("the initializer")()
        self._say("initialized")

    def _call(self, request: RunRequest, task: store.Delivery) -> Packed:
        fn, args, kwargs = task.open("the function or an argument")
        if request.more_args is not None:
            args = *args, *store.Delivery(request.more_args).open("an argument")
        np.seterr(**request.surroundings.errstate)
        # An error in a collective fails the step at once, even if the function catches it.
        token = self.step.on_stop(self._report_failure)
        try:
            result = fn(*args, **kwargs)
        finally:
            self.step.remove_on_stop(token)
            memory_maps.flush()
        if self.member.started:  # which fails the step, and says more than a pickler would
            return pack(None)
        self.warnings += task.warnings()
        return self._pack_result(result)

    def _pack_result(self, result: Any) -> Packed:
        kept: dict[int, Any] = {}
        if self.step.keeps_results:
            leaves, structure = trees.flatten(result, "result")
            for index, leaf in enumerate(map(localized, leaves)):
                if found := _to_keep(leaf, self.member.rank):
                    leaves[index], kept[found[0].key] = found
            result = trees.unflatten(structure, leaves)
        try:
            packed = pack(result, _captured_tensor)
        except MemoryError:
            raise
        except Exception as error:
            raise InvalidArgumentError(
                f"the result cannot be sent to the host, because it cannot be pickled: "
                f"{brief(error)}. Return arrays and plain data, or keep it with device.create."
            ) from None
        store.held.update(kept)
        return packed

    def _events(self, began: float) -> list[Event]:
        return [
            e._replace(start=e.start - began, end=e.end - began, site=portable.site(e.site))
            for recorder in self._recorders
            for e in recorder.snapshot()[0]
            if e.kind != "step"
        ]

    def _report_failure(self) -> None:
        if not self._host_has_stopped:
            self._say("failed", Failure.of(self.member, self.step.agreed()))


def _to_keep(leaf: Any, rank: int) -> tuple[Handle, Any] | None:
    """The host's handle and what it stands for, if a leaf of the result stays here."""
    if type(leaf) is Kept:
        return Handle((), np.dtype(object), rank, next(_keys)), leaf.value
    if type(leaf) is np.ndarray:
        if leaf.nbytes > _KEPT_BYTES and not leaf.dtype.hasobject:
            return Handle(leaf.shape, leaf.dtype, rank, next(_keys)), read_only(leaf)
    elif (library := library_of(leaf)) is not None:
        with contextlib.suppress(UnfitLeafError):  # the host says what is wrong with it
            array = as_leaf(leaf)
            return Handle(array.shape, array.dtype, rank, next(_keys), library), array
    return None


def _say(channel: Channel, number: int, kind: str, *content: object) -> None:
    with contextlib.suppress(OSError):  # the host has hung up, and the main thread is leaving
        channel.send(kind, number, *content)


def _captured_tensor(value: Any) -> Any:
    return (_identity, (localized(value),)) if type(value) is ParallelTensor else None


def _identity(value: Any) -> Any:
    return value
