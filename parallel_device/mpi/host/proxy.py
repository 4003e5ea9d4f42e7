"""A host thread that stands in for one worker's device, and makes its calls in the host's step.

So matching, diagnosis and the choice among errors are the same code as on threads.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from device_thread.errors import (
    Cancelled,
    InvalidArgumentError,
    ParallelDeviceError,
    brief,
)
from parallel_device.host.device import ParallelDevice
from parallel_device.host.tensors.tensor import ParallelTensor
from parallel_device.host.tensors.variable import Variable
from parallel_device.mpi.host.job import Conversation
from parallel_device.mpi.host.transport import MpiTransport
from parallel_device.mpi.wire import portable
from parallel_device.mpi.wire.handles import Handle
from parallel_device.mpi.wire.packing import Packed, forwarded, pack, unpack
from parallel_device.mpi.wire.portable import Failure, RemoteCall
from parallel_device.mpi.wire.requests import RunRequest
from parallel_device.mpi.worker import store
from parallel_device.rules import trees
from parallel_device.rules.mesh import Group
from parallel_device.rules.phantom import Phantom
from parallel_device.runtime.matching.matcher import Matcher
from parallel_device.runtime.matching.messages import Message, Tag
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Member
from parallel_device.runtime.tracing.events import Event
from parallel_device.runtime.tracing.tracer import tracer_of

_Ranks = tuple[int, ...] | None
"""A group's ranks, or `None` for all."""


class Proxy:
    """One execution, on the host. `variable_key` gives the key by which workers know a variable."""

    def __init__(
        self, member: Member, transport: MpiTransport, variable_key: Callable[[Variable], int]
    ) -> None:
        self._member = member
        self._transport = transport
        self._variable_key = variable_key
        self._uploads: dict[int, Handle] = {}
        self.initialized = False

    def call(self, task: tuple[Any, ...], keeps_result: bool, initializer: Any) -> Any:
        """Have the worker call `fn` with `args` and `kwargs`, and return or raise what it does."""
        member, transport, step = self._member, self._transport, self._member.step
        with transport.job.conversation(member.rank) as worker:
            call = self._pack(task, "the function or an argument")
            request = self._request(keeps_result, initializer)
            arrays = {key: handle.local for key, handle in self._uploads.items()}
            began = step.clock.now(member.rank)
            worker.say("run", request, pack(arrays, maps_by_path=True), call)
            token = step.on_stop(functools.partial(worker.post, "stop"))
            if token is None:
                worker.post("stop")
            try:
                result, failure, events = self._serve(worker)
            finally:
                step.remove_on_stop(token)
        if (tracer := tracer_of(step)) is not None and not member.abandoned:
            tracer.add_remote(member.rank, events, began)
        value = None if result is None else self._adopt(result)
        if failure is not None:
            failure.apply(member)
            if member.error is not None and not (failure.caught and transport.can_assign):
                raise member.error
            if member.error is None and (failure.cancelled_in or result is None):
                raise Cancelled
        else:
            for handle in self._uploads.values():
                handle.is_there = True
        return value

    def _request(self, keeps_result: bool, initializer: Any) -> RunRequest:
        member, transport, step = self._member, self._transport, self._member.step
        return RunRequest(
            history=transport.histories[member.rank],
            initializer=initializer and self._pack(initializer, "the initializer"),
            freed=transport.job.take_freed(member.rank),
            path=sys.path,
            folder=_working_directory(),
            step_id=step.id,
            origin=portable.site(step.origin),
            restriction=member.restriction,
            keeps_result=keeps_result,
            traced=tracer_of(step) is not None,
            errstate=np.geterr(),
        )

    def _serve(self, worker: Conversation) -> tuple[Packed | None, Failure | None, list[Event]]:
        while True:
            kind, *content = worker.hear()
            if kind == "done":
                return content[0], content[1], content[2]
            if kind == "broken":
                worker.job.lose_transfer(worker.rank, content[0])
                return None, content[1], []
            if kind == "stack":
                self._transport.stacks[worker.rank] = content[0]
            elif kind == "failed":
                content[0].apply(self._member)
            elif kind == "initialized":
                self.initialized = True
            else:
                self._reply(worker, kind, content)

    def _reply(self, worker: Conversation, kind: str, content: list[Any]) -> None:
        """Answer a call or else end the job, since the worker and perhaps its peers are waiting."""
        try:
            worker.say("reply", *self._answer(kind, *content))
        except BaseException as error:
            worker.job.give_up(worker.rank, f"could not be answered ({brief(error)})")
            raise worker.job.error() from None

    def _answer(self, kind: str, call: RemoteCall, *details: Any) -> tuple[Any, Any]:
        """`None` and the answer to a call, or the class and arguments of what it raises."""
        self._member.recent.append(call)
        try:
            step = self._member.step
            if step.stopped:
                raise Cancelled
            return None, getattr(self, f"_{kind}")(step.open_matcher(), call, *details)
        except (Cancelled, Exception) as error:
            if (
                self._member.rank in self._transport.orders
            ):  # too late to refuse: its peers have theirs
                raise
            if isinstance(error, Cancelled | ParallelDeviceError):
                return type(error), error.args
            return InvalidArgumentError, (f"the host could not take {call}: {brief(error)}",)

    def _meet(self, matcher: Matcher, call: RemoteCall, ranks: _Ranks, header: Packed) -> Any:
        offer = unpack(header)
        result = self._wait(matcher.meet(call, self._group(ranks), offer))
        return pack(result), offer.reply, self._transport.orders.pop(call.rank, None)

    def _send(
        self, matcher: Matcher, call: RemoteCall, to: int, tag: Tag, value: Any, nbytes: int
    ) -> None:
        context = self._group(None).context
        self._wait(matcher.send(Message(call, context, call.rank, to, tag, value, nbytes)))

    def _recv(
        self, matcher: Matcher, call: RemoteCall, ranks: _Ranks, source: int | None, tag: Tag
    ) -> Any:
        message = self._wait(matcher.receive(call, self._group(ranks), source, tag, takes=True))
        parcel, packed = message.value
        packed, mpi_tag = forwarded(packed), None
        if parcel is not None:
            mpi_tag = self._transport.next_tag()
            sender = self._transport.job.channels[message.source]
            sender.post("ship", 0, parcel, self._member.rank, mpi_tag)
        return message.source, packed, mpi_tag

    def _wait(self, operation: Operation[Any]) -> Any:
        self._member.step.wait(operation.call, (operation,))
        return operation.outcome()

    def _group(self, ranks: _Ranks) -> Group:
        return self._member.step.topology.mesh.everyone if ranks is None else _group(ranks)

    def _pack(self, value: Any, what: str) -> Packed:
        try:
            return pack(value, self._reduce, maps_by_path=True)
        except ParallelDeviceError:
            raise
        except Exception as error:
            raise InvalidArgumentError(
                f"{what} cannot be sent to a worker, because it cannot be pickled: {brief(error)}. "
                "Workers get copies of arguments and of what the function captures. "
                "Open files, locks and the like inside the function."
            ) from None

    def _reduce(self, value: Any) -> Any:
        """How what lives on the devices is pickled for this one."""
        kind = type(value)
        if kind is Handle:
            value.job.require_alive()
            if not value.is_there:
                self._uploads[value.key] = value
            return store.array, (value.key,)
        if kind is ParallelTensor or kind is Variable:
            if value._core.topology is not self._member.step.topology:
                raise _not_nested(f"a {kind.__name__} of another device")
            if kind is Variable:
                key = self._variable_key(value)
                restriction = self._member.restriction
                must_agree = restriction is not None and restriction.any_device
                return store.variable, (key, must_agree and self._transport.differs(key))
            rank, held = value._local_rank(), enumerate(value._components)
            return store.tensor, ([x if r == rank else Phantom(x.shape, x.dtype) for r, x in held],)
        if isinstance(value, ParallelDevice):
            raise _not_nested("a ParallelDevice")
        return None

    def _adopt(self, result: Packed) -> Any:
        value = unpack(result)
        for leaf in trees.flatten(value)[0] if self._member.step.keeps_results else ():
            if type(leaf) is Handle:
                leaf.job = self._transport.job
        return value


@functools.lru_cache(maxsize=1024)
def _group(ranks: tuple[int, ...]) -> Group:
    return Group(list(ranks))


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return None


def _not_nested(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{what} cannot be sent to an MPI worker, and the function or an argument holds one. "
        "Pass arrays, use pdev.size() for len(device), or open a new device inside the function."
    )
