"""One function that a worker runs for the host, and the relay of its calls."""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from queue import SimpleQueue
from typing import Any

import numpy as np

from device_thread.errors import Cancelled, InvalidArgumentError, UnavailableError, brief
from parallel_device.host.tensors.tensor import ParallelTensor, localized
from parallel_device.mpi.wire import pieces, portable
from parallel_device.mpi.wire.channel import Channel
from parallel_device.mpi.wire.handles import Handle
from parallel_device.mpi.wire.packing import Packed, pack, unpack
from parallel_device.mpi.wire.pieces import Orders, Piece
from parallel_device.mpi.wire.portable import CallRecord, Failure
from parallel_device.mpi.wire.requests import RunRequest
from parallel_device.mpi.worker import breakage, store, transfers
from parallel_device.rules import arrays, trees
from parallel_device.rules.leaves import read_only
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import QUIET, Offer
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.matching.mailboxes import Message, Tag
from parallel_device.runtime.member import Call, Member
from parallel_device.runtime.step import Step, StepConfig
from parallel_device.runtime.tracing.events import Recorder, Span

_KEPT_BYTES = 4096  # a smaller result goes back with the answer, since it is likely to be read
_keys = itertools.count(-1, -1)


class Execution:
    """A step of one member. The device's thread runs it, and the channel's reader steers it."""

    def __init__(
        self, channel: Channel, world: Any, config: StepConfig, number: int, request: RunRequest
    ) -> None:
        self._channel = channel
        self._world = world
        self._number = number
        self.request = request
        self.replies: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self.parcels: dict[int, list[Any]] = {}  # large messages, until the host says where to
        self._told_to_stop = False
        self._bound = False  # whether a peer may be counting on a transfer; the device's thread's
        step = self.step = Step(config, math.inf, None, None)
        step.id, step.origin, step.relay = request.step_id, request.origin, self
        step.recorders = (Recorder(),) if request.traced else ()
        self.member = Member(step, world.rank, (contextvars.Context(), int, (), {}))
        self.member.alone, self.member.anonymous = request.alone, request.anonymous
        step.members, step.unfinished = [self.member] * world.size, 1

    def run(
        self, uploads: Packed, call: Packed, before_answer: Callable[["Execution"], None]
    ) -> None:
        """On the device's thread: call the function, and answer the host."""
        member, step = self.member, self.step
        began = step.pace.now(member)
        member.task = contextvars.Context(), self._call, (uploads, call), {}
        member.run(self.request.initializer and self._initialize)
        failure = Failure.of(member) if step.stopped else None
        events = [
            e._replace(start=e.start - began, end=e.end - began, site=portable.site(e.site))
            for recorder in step.recorders
            for e in recorder.snapshot()[0]
            if e.kind != "step"
        ]
        before_answer(self)
        result = member.result
        step.dispose()
        step.relay = None
        self._say("done", result, failure, events)

    def stop(self) -> None:
        """Cancel the member, and first tell the host where it is."""
        [stack] = stacks.of_threads([self.member.thread_id])
        self._say("stack", tuple(map(portable.site, stack)))
        self._told_to_stop = True
        self.step.stop()

    def _initialize(self) -> None:
        assert self.request.initializer is not None
        _load(self.request.initializer, "the initializer")()
        self.member.alone = None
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
            self.step.cancellation.try_deregister(token)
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
        if not self._told_to_stop:
            self._say("failed", Failure.of(self.member))

    # The relay

    def meet(self, call: Call, group: Group, offer: Offer) -> Any:
        """Agree through the host, and then move the large arrays through MPI."""
        headers = pieces.headers(self.member.rank, offer.leaves, offer.rule)
        header = pack(Offer(offer.rule, offer.label, headers, offer.structure, offer.own))
        ranks = None if group is self.step.topology.mesh.everyone else group.ranks
        with self._binding():
            packed, offer.reply, orders = self._ask("meet", CallRecord.of(call), ranks, header)
            self._bound = orders is not None
            leaves, structure = trees.flatten(unpack(packed))
            if orders is not None:
                QUIET.copy().run(self._transfer, orders, group, offer, leaves)
        for index, out in enumerate(offer.out or ()):
            if type(out) is np.ndarray or isinstance(out, np.memmap):
                if leaves[index] is not out:
                    np.copyto(out, leaves[index])
                leaves[index] = out
        return trees.unflatten(structure, leaves)

    def send(self, message: Message) -> None:
        """Post the header. Large arrays wait here until the host has matched it."""
        leaves, structure = trees.flatten(message.value)
        headers = pieces.headers(self.member.rank, leaves)
        large = [leaf for leaf, header in zip(leaves, headers, strict=True) if header is not leaf]
        parcel = next(_keys) if large else None
        if parcel is not None:
            self.parcels[parcel] = large
        value = parcel, pack((headers, structure))
        self._ask(
            "send", CallRecord.of(message.call), message.to, message.tag, value, message.nbytes
        )

    def receive(self, call: Call, sources: Collection[int], tag: Tag) -> Message:
        """Have the host match a message, and take its large arrays from the sender."""
        with self._binding():
            source, packed, mpi_tag = self._ask("recv", CallRecord.of(call), list(sources), tag)
            self._bound = mpi_tag is not None
            leaves, structure = unpack(packed)
            if mpi_tag is not None:
                exchange = transfers.Exchange(self._world, mpi_tag)
                leaves = [exchange.assemble(x, ()) if type(x) is Piece else x for x in leaves]
                exchange.finish()
        return Message(call, source, self.member.rank, tag, trees.unflatten(structure, leaves), 0)

    @contextlib.contextmanager
    def _binding(self) -> Iterator[None]:
        """An error in the block ends the job, unless the host has said that nothing will move."""
        self._bound = True
        try:
            yield
        except BaseException as error:
            if self._bound:
                breakage.end_job(self._channel, error, self._number)
            raise

    def _transfer(self, orders: Orders, group: Group, offer: Offer, results: list[Any]) -> None:
        for index in orders.reduced:
            # With several leaves, writing one's buffer early could spoil another's input.
            out = offer.out[0] if offer.out is not None and len(offer.out) == 1 else None
            total = transfers.reduce(
                self._world, orders, offer.rule, group, offer.leaves[index], out
            )
            if total is not None:
                results[index] = total
        exchange = transfers.Exchange(self._world, orders.tag)
        for rank, source in orders.sends:
            exchange.send(rank, source.take(offer.leaves))
        for index, leaf in enumerate(results):
            if type(leaf) is Piece:
                results[index] = arrays.freeze(exchange.assemble(leaf, offer.leaves))
        exchange.finish()

    def _ask(self, *question: Any) -> Any:
        """The host always answers, if only that the step has stopped."""
        self._say(*question)
        with Span(self.member, "wait", "wait"):
            verdict, answer = self.replies.get()
        if verdict is None:
            return answer
        self._bound = False
        if verdict is Cancelled:
            self._told_to_stop = True
        raise verdict(*answer)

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
