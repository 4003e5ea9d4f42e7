"""A worker's matcher. The host matches each call, and then large arrays move through MPI."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from device_thread.errors import Cancelled, FailedPreconditionError
from parallel_device.mpi.wire import pieces
from parallel_device.mpi.wire.channel import Channel
from parallel_device.mpi.wire.packing import pack, unpack
from parallel_device.mpi.wire.pieces import Orders, Piece
from parallel_device.mpi.wire.portable import RemoteCall
from parallel_device.mpi.worker import breakage, transfers
from parallel_device.rules import arrays, trees
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import QUIET, Offer
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.matching.matcher import Matcher
from parallel_device.runtime.matching.messages import ANY_TAG, AnyTag, Message, Tag
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Step

_parcels = itertools.count()


class Relay(Matcher):
    """Each call is over when its post returns. The fields are the device's thread's."""

    def __init__(self, channel: Channel, world: Any, step: Step, number: int) -> None:
        self._channel = channel
        self._world = world
        self._step = step
        self._number = number  # of the execution
        self.parcels: dict[int, list[Any]] = {}  # large messages, until the host says where to
        self.host_has_stopped = False  # only ever set, by either thread
        self._bound = False  # whether a peer may be counting on a transfer
        self._questions: list[_Question] = []  # at most one, which the channel's reader pops

    def hear(self, error: type[BaseException] | None, answer: Any) -> None:
        """On the channel's reader: the host's answer, or the class and arguments of its error."""
        question = self._questions.pop()
        question.result = error, answer
        self._step.complete([question])

    def meet(self, call: CallRecord, group: Group, offer: Offer) -> Operation[Any]:
        """Agree through the host, and then move the large arrays through MPI."""
        _require_blocking(call)
        headers = pieces.headers(call.rank, offer.leaves, offer.rule)
        header = pack(Offer(offer.rule, offer.label, headers, offer.structure, offer.own))
        with self._binding():
            packed, offer.reply, orders = self._ask("meet", call, self._ranks(group), header)
            self._bound = orders is not None
            leaves, structure = trees.flatten(unpack(packed))
            if orders is not None:
                QUIET.copy().run(self._transfer, orders, group, offer, leaves)
        for index, out in enumerate(offer.out or ()):
            if type(out) is np.ndarray or isinstance(out, np.memmap):
                if leaves[index] is not out:
                    np.copyto(out, leaves[index])
                leaves[index] = out
        return _finished(call, trees.unflatten(structure, leaves))

    def send(self, message: Message) -> Operation[None]:
        """Post the header. Large arrays wait here until the host has matched it."""
        _require_blocking(message.call)
        leaves, structure = trees.flatten(message.value)
        headers = pieces.headers(message.source, leaves)
        large = [leaf for leaf, header in zip(leaves, headers, strict=True) if header is not leaf]
        parcel = next(_parcels) if large else None
        if parcel is not None:
            self.parcels[parcel] = large
        value = parcel, pack((headers, structure))
        self._ask("send", message.call, message.to, message.tag, value, message.nbytes)
        return _finished(message.call, None)

    def receive(
        self, call: CallRecord, group: Group, source: int | None, tag: Tag | AnyTag, takes: bool
    ) -> Operation[Message]:
        """Have the host match a message, and take its large arrays from the sender."""
        _require_blocking(call)
        if not takes or tag is ANY_TAG:
            what = "ANY_TAG" if takes else "probe"
            raise _refusal(what, "Use recv with one tag, and say in the message what it is.")
        with self._binding():
            sender, packed, mpi_tag = self._ask("recv", call, self._ranks(group), source, tag)
            self._bound = mpi_tag is not None
            leaves, structure = unpack(packed)
            if mpi_tag is not None:
                exchange = transfers.Exchange(self._world, mpi_tag)
                leaves = [exchange.assemble(x, ()) if type(x) is Piece else x for x in leaves]
                exchange.finish()
        value = trees.unflatten(structure, leaves)
        return _finished(call, Message(call, group.context, sender, call.rank, tag, value, 0))

    def _ranks(self, group: Group) -> tuple[int, ...] | None:
        return None if group is self._step.topology.mesh.everyone else group.ranks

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

    def _ask(self, kind: str, call: CallRecord, *details: Any) -> Any:
        question = _Question(call)
        self._questions.append(question)
        self._channel.send(kind, self._number, RemoteCall(call), *details)
        self._step.wait(call, (question,))
        error, answer = question.result
        if error is None:
            return answer
        self._bound = False
        if error is Cancelled:
            self.host_has_stopped = True
        raise error(*answer)


class _Question(Operation[Any]):
    """The host always answers, if only that the step has stopped. Until then peers may need us."""

    def __init__(self, call: CallRecord) -> None:
        super().__init__(call)
        self.under_way = True

    def is_in_use(self) -> bool:
        return True


def _finished(call: CallRecord, result: Any) -> Operation[Any]:
    operation = Operation[Any](call)
    operation.result, operation.done = result, True
    return operation


def _refusal(what: str, remedy: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{what} does not work on an MpiDevice yet, only on threads and in the simulator. {remedy}"
    )


def _require_blocking(call: CallRecord) -> None:
    if call.started:
        raise _refusal("start", f"Call pdev.{call.name} directly.")
