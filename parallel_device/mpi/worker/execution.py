"""One function that a worker runs for the host."""

import contextvars
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from device_thread.errors import InvalidArgumentError, UnavailableError, brief
from parallel_device.host.tensors.tensor import ParallelTensor, localized
from parallel_device.mpi.wire import portable
from parallel_device.mpi.wire.channel import Channel
from parallel_device.mpi.wire.handles import Handle
from parallel_device.mpi.wire.packing import Packed, pack, unpack
from parallel_device.mpi.wire.portable import Failure
from parallel_device.mpi.wire.requests import RunRequest
from parallel_device.mpi.worker import store
from parallel_device.mpi.worker.relay import Relay
from parallel_device.rules import trees
from parallel_device.rules.leaves import read_only
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.step import Step, StepConfig
from parallel_device.runtime.tracing.events import Recorder
from parallel_device.runtime.tracing.tracer import trace

_KEPT_BYTES = 4096  # a smaller result goes back with the answer, since it is likely to be read
_keys = itertools.count(-1, -1)


class Execution:
    """A step of one member. The device's thread runs it, and the channel's reader steers it."""

    def __init__(
        self, channel: Channel, world: Any, config: StepConfig, number: int, request: RunRequest
    ) -> None:
        self._channel = channel
        self._number = number
        self.request = request
        step = self.step = Step(config, math.inf, None, None)
        step.id, step.origin = request.step_id, request.origin
        step.matcher = self.relay = Relay(channel, world, step, number)
        step.assign([(contextvars.Context(), int, (), {})], world.rank)  # `run` has the real task
        [self.member] = step.members
        self.member.restriction = request.restriction
        self._recorders = [Recorder()] if request.traced else []
        if request.traced:
            trace(step, self._recorders, "")

    def run(
        self, uploads: Packed, call: Packed, before_answer: Callable[["Execution"], None]
    ) -> None:
        """On the device's thread: call the function, and answer the host."""
        member, step = self.member, self.step
        began = step.clock.now(member.rank)
        member.task = contextvars.Context(), self._call, (uploads, call), {}
        member.run(self.request.initializer and self._initialize)
        failure = Failure.of(member) if step.stopped else None
        events = [
            e._replace(start=e.start - began, end=e.end - began, site=portable.site(e.site))
            for recorder in self._recorders
            for e in recorder.snapshot()[0]
            if e.kind != "step"
        ]
        before_answer(self)
        result = member.result
        step.dispose()
        self._say("done", result, failure, events)

    def stop(self) -> None:
        """Cancel the member, and first tell the host where it is."""
        [stack] = stacks.of_threads([self.member.thread_id])
        self._say("stack", tuple(map(portable.site, stack)))
        self.relay.host_has_stopped = True
        self.step.stop()

    def _initialize(self) -> None:
        assert self.request.initializer is not None
        _load(self.request.initializer, "the initializer")()
        self._say("initialized")

    def _call(self, uploads: Packed, call: Packed) -> Packed:
        store.held.update(_load(uploads, "an argument"))
        fn, args, kwargs = _load(call, "the function or an argument")
        np.seterr(**self.request.errstate)
        # An error in a collective fails the step at once, even if the function catches it.
        token = self.step.on_stop(self._report_failure)
        try:
            result = fn(*args, **kwargs)
        finally:
            self.step.remove_on_stop(token)
        return self._pack_result(result)

    def _pack_result(self, result: Any) -> Packed:
        kept: dict[int, Any] = {}
        if self.request.keeps_result:
            leaves, structure = trees.flatten(result)
            for index, leaf in enumerate(map(localized, leaves)):
                is_plain = type(leaf) is np.ndarray and not leaf.dtype.hasobject
                if is_plain and leaf.nbytes > _KEPT_BYTES:
                    leaves[index] = Handle(leaf.shape, leaf.dtype, self.member.rank, next(_keys))
                    kept[leaves[index].key] = read_only(leaf)
            result = trees.unflatten(structure, leaves)
        try:
            packed = pack(result, _captured_tensor)
        except Exception as error:
            raise InvalidArgumentError(
                f"the result cannot be sent to the host, because it cannot be pickled: "
                f"{brief(error)}. Return arrays and plain data."
            ) from None
        store.held.update(kept)
        return packed

    def _report_failure(self) -> None:
        if not self.relay.host_has_stopped:
            self._say("failed", Failure.of(self.member))

    def _say(self, kind: str, *content: Any) -> None:
        self._channel.send(kind, self._number, *content)


def _captured_tensor(value: Any) -> Any:
    return (_identity, (localized(value),)) if type(value) is ParallelTensor else None


def _identity(value: Any) -> Any:
    return value


def _load(packed: Packed, what: str) -> Any:
    try:
        return unpack(packed)
    except ImportError as error:
        raise UnavailableError(
            f"{what} needs a module that this worker cannot import: {error}. Install it on every "
            "host, or put it in a folder that all of them see at the same path."
        ) from error
