"""A host thread that stands in for one worker's device, and makes its calls in the host's step.

So matching, diagnosis and the choice among errors are the same code as on threads.
"""

import functools
import os
import sys
import threading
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
from parallel_device.host.tensors.variable import Variable, are_alike
from parallel_device.mpi.host.job import Conversation, Job
from parallel_device.mpi.wire import pieces, portable
from parallel_device.mpi.wire.handles import Handle
from parallel_device.mpi.wire.packing import Packed, forwarded, pack, unpack
from parallel_device.mpi.wire.pieces import Orders
from parallel_device.mpi.wire.portable import CallRecord, Failure, RemoteCall
from parallel_device.mpi.wire.requests import History, RunRequest
from parallel_device.mpi.worker import store
from parallel_device.rules import reductions, trees
from parallel_device.rules.mesh import Group
from parallel_device.rules.phantom import Phantom
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.matching import mailboxes, meetings
from parallel_device.runtime.matching.mailboxes import Message, Tag
from parallel_device.runtime.matching.meetings import Meeting
from parallel_device.runtime.member import Member
from parallel_device.runtime.pace import Pace
from parallel_device.runtime.state import Value
from parallel_device.runtime.tracing.events import Event

_TAGS = 32_000  # MPI promises no more


class HostPace(Pace):
    """The host's state for one step. Each entry belongs to one rank's proxy, or to a meeting."""

    crew_size = 1

    def __init__(self, job: Job, committed: int, abandoned: list[int], can_assign: bool) -> None:
        self.job = job
        self.serial = next(job.numbers)
        self.histories = [History(self.serial, committed, serial) for serial in abandoned]
        self.can_assign = can_assign
        self.stacks: dict[int, tuple[stacks.Site, ...]] = {}
        self.orders: dict[int, Orders] = {}
        self._large: dict[Meeting, list[int]] = {}
        self._comparing = threading.Lock()  # guards `_differs`
        self._differs: dict[int, bool] = {}

    def park(self, member: Member) -> None:
        member.gate.park()  # the worker traces its own waits

    def on_meeting(self, meeting: Meeting) -> None:
        self._large[meeting] = pieces.even_out(meeting.group.ranks, meeting.offers)

    def dismiss(self, meeting: Meeting, by: Member) -> None:
        ranks, offers, large = meeting.group.ranks, meeting.offers, self._large.pop(meeting, [])
        if large and not meeting.failed:
            tag = self.next_tag()
            if isinstance(offers[0].rule, reductions.Reduction):
                weights = None if offers[0].own is None else [offer.own for offer in offers]
                self.orders |= dict.fromkeys(ranks, Orders(tag, [], large, weights))
            else:
                sends = pieces.sends(ranks, offers).items()
                self.orders |= {rank: Orders(tag, parts, [], None) for rank, parts in sends}
        super().dismiss(meeting, by)

    def next_tag(self) -> int:
        """A tag that no transfer under way has."""
        return next(self.job.numbers) % _TAGS

    def differs(self, key: int) -> bool:
        """Whether a variable differed between the workers when the step began."""
        with self._comparing:
            if key not in self._differs:
                values = (self._read(rank, key) for rank in range(len(self.histories)))
                self._differs[key] = not are_alike(values)
            return self._differs[key]

    def _read(self, rank: int, key: int) -> Value:
        with self.job.conversation(rank) as worker:
            worker.say("read", key, self.histories[rank])
            value: Value = unpack(worker.hear()[1])
        return value


class Proxy:
    """One execution, on the host. `variable_key` gives the key by which workers know a variable."""

    def __init__(
        self, member: Member, pace: HostPace, variable_key: Callable[[Variable], int]
    ) -> None:
        self._member = member
        self._pace = pace
        self._variable_key = variable_key
        self._uploads: dict[int, Handle] = {}
        self.initialized = False

    def call(self, task: tuple[Any, ...], keeps_result: bool, initializer: Any) -> Any:
        """Have the worker call `fn` with `args` and `kwargs`, and return or raise what it does."""
        member, pace, step = self._member, self._pace, self._member.step
        with pace.job.conversation(member.rank) as worker:
            call = self._pack(task, "the function or an argument")
            request = self._request(keeps_result, initializer)
            arrays = {key: handle.local for key, handle in self._uploads.items()}
            began = pace.now(member)
            worker.say("run", request, pack(arrays, maps_by_path=True), call)
            token = step.on_stop(functools.partial(worker.post, "stop"))
            if token is None:
                worker.post("stop")
            try:
                result, failure, events = self._serve(worker)
            finally:
                step.cancellation.try_deregister(token)
        self._record(events, began)
        value = None if result is None else self._adopt(result)
        if failure is not None:
            failure.apply(member)
            if member.error is not None and not (failure.caught and pace.can_assign):
                raise member.error
            if member.error is None and (failure.cancelled_in or result is None):
                raise Cancelled
        else:
            for handle in self._uploads.values():
                handle.is_there = True
        return value

    def _request(self, keeps_result: bool, initializer: Any) -> RunRequest:
        member, pace, step = self._member, self._pace, self._member.step
        return RunRequest(
            history=pace.histories[member.rank],
            initializer=initializer and self._pack(initializer, "the initializer"),
            freed=pace.job.take_freed(member.rank),
            path=sys.path,
            folder=_working_directory(),
            step_id=step.id,
            origin=portable.site(step.origin),
            alone=member.alone,
            anonymous=member.anonymous,
            keeps_result=keeps_result,
            traced=bool(step.recorders),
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
                self._pace.stacks[worker.rank] = content[0]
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

    def _answer(self, kind: str, record: CallRecord, *details: Any) -> tuple[Any, Any]:
        """`None` and the answer to a call, or the class and arguments of what it raises."""
        call = RemoteCall(self._member, record)
        self._member.recent.append(call)
        try:
            return None, getattr(self, f"_{kind}")(call, *details)
        except (Cancelled, Exception) as error:
            if self._member.rank in self._pace.orders:  # too late to refuse: its peers have theirs
                raise
            if isinstance(error, Cancelled | ParallelDeviceError):
                return type(error), error.args
            return InvalidArgumentError, (f"the host could not take {call}: {brief(error)}",)

    def _meet(self, call: RemoteCall, ranks: tuple[int, ...] | None, header: Packed) -> Any:
        group = self._member.step.topology.mesh.everyone if ranks is None else _group(ranks)
        offer = unpack(header)
        result = meetings.meet(call, group, offer)
        return pack(result), offer.reply, self._pace.orders.pop(self._member.rank, None)

    def _send(self, call: RemoteCall, to: int, tag: Tag, value: Any, nbytes: int) -> None:
        mailboxes.send(Message(call, self._member.rank, to, tag, value, nbytes))

    def _recv(self, call: RemoteCall, sources: list[int], tag: Tag) -> Any:
        message = mailboxes.receive(call, set(sources), tag)
        parcel, packed = message.value
        packed, mpi_tag = forwarded(packed), None
        if parcel is not None:
            mpi_tag = self._pace.next_tag()
            sender = self._pace.job.channels[message.source]
            sender.post("ship", 0, parcel, self._member.rank, mpi_tag)
        return message.source, packed, mpi_tag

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
                return store.variable, (key, self._member.anonymous and self._pace.differs(key))
            rank, held = value._local_rank(), enumerate(value._components)
            return store.tensor, ([x if r == rank else Phantom(x.shape, x.dtype) for r, x in held],)
        if isinstance(value, ParallelDevice):
            raise _not_nested("a ParallelDevice")
        return None

    def _adopt(self, result: Packed) -> Any:
        value = unpack(result)
        for leaf in trees.flatten(value)[0] if self._member.step.keeps_results else ():
            if type(leaf) is Handle:
                leaf.job = self._pace.job
        return value

    def _record(self, events: list[Event], began: float) -> None:
        """Add the worker's events, whose times count from when it began, to the open traces."""
        member = self._member
        for event in events if not member.abandoned else ():
            depth = event.depth + len(member.spans) - 1
            placed = event._replace(start=began + event.start, end=began + event.end, depth=depth)
            for recorder in member.step.recorders:
                recorder.add(placed)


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
