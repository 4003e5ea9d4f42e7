"""One rank's operation in a collective, and how it comes by its result."""

import contextlib
from collections.abc import Callable, Set
from functools import partial
from typing import Any

import numpy as np

from device_thread.errors import InvalidArgumentError, MismatchError
from parallel_device.mpi.peers.headers import Agreement, Header
from parallel_device.mpi.peers.network import Transfer
from parallel_device.rules import trees
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.mesh import Group
from parallel_device.rules.performing import perform, perform_on
from parallel_device.rules.rule import QUIET, Offer, check
from parallel_device.rules.topology import Topology
from parallel_device.runtime.failures import diagnosis
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation

__tracebackhide__ = True  # pytest shows the user's call instead


class Arrival(Operation[Any]):
    """Until it is done, it belongs to whoever has the network, and from then on to its device.

    The device applies the rule when it asks for the result, since trees may run users' code.
    """

    def __init__(
        self,
        call: CallRecord,
        topology: Topology,
        group: Group,
        offer: Offer,
        header: Header,
        values: bytes,
    ) -> None:
        Operation.__init__(self, call)
        self._topology = topology
        self.group = group
        self.header = header
        self.offer: Offer | None = offer  # until the rule has been applied
        # What it has heard, beginning with its own; in the end, by position.
        self.headers, self.values = [header.data], [values]
        self.agreement: Agreement | None = None
        self.is_doomed = False  # the host has seen a member return without it; only ever set
        self._moved: dict[int, Any] = {}  # what the transfers gave, by the index of the leaf

    def transfer(self) -> Transfer[None]:
        """Move the large arrays."""
        offer, agreement = self.offer, self.agreement
        assert offer is not None and agreement is not None
        # In a tree, writing one leaf's buffer early could spoil another's input. And a started
        # call's transfer may outlast a failed step, and with it the loan of the buffer.
        is_direct = agreement.is_bare and not self.call.started
        out = offer.out[0] if offer.out is not None and is_direct else None
        for index, move in agreement.moves.items():
            x = offer.leaves[index] if index < len(offer.leaves) else None  # or the root gives it
            self._moved[index] = yield from move(x, out)

    def return_buffers(self) -> None:
        """Let the device have its arrays back, although the others may yet count on their data."""
        assert self.offer is not None
        self.offer.out = None
        for index, leaf in enumerate(self.offer.leaves):
            if type(leaf) is np.ndarray and leaf.flags.writeable:
                with contextlib.suppress(MemoryError):  # which must not cost the job
                    self.offer.leaves[index] = leaf.copy()

    def outcome(self) -> Any:
        if self.error is None and self.offer is not None:
            try:
                QUIET.copy().run(self._apply)
            except (DisagreementError, InvalidArgumentError) as refusal:
                self.error = self._error_for(refusal)
            self.offer, self.values, self._moved = None, [], {}
        return Operation.outcome(self)

    def disagreement(self) -> Callable[[], BaseException] | None:
        """What its device has yet to find out about one that is done. Any thread may ask."""
        agreement, values = self.agreement, self.values
        if self.error is not None or agreement is None or agreement.is_uniform or not values:
            return self.error
        try:
            check(agreement.offers(values))
        except (DisagreementError, InvalidArgumentError) as refusal:
            return self._error_for(refusal)
        return None

    def is_hopeless(self, returned: Set[int]) -> bool:
        return self.is_doomed

    def is_in_use(self) -> bool:
        return True  # a stop completes it, once the buffers are the device's again

    def _error_for(self, refusal: Exception) -> Callable[[], BaseException]:
        if not isinstance(refusal, DisagreementError):
            return partial(InvalidArgumentError, str(refusal))
        assert self.agreement is not None
        members = zip(self.group.ranks, self.agreement.headers, strict=True)
        calls = [CallRecord(rank, self.call.name, header.site) for rank, header in members]
        return partial(MismatchError, diagnosis.explain_calls(self._topology, refusal, calls))

    def _apply(self) -> None:
        offer, agreement, moved = self.offer, self.agreement, self._moved
        assert offer is not None and agreement is not None
        if moved and agreement.is_bare and not agreement.has_own and type(moved[0]) is not list:
            self.result = _into(offer.out, 0, moved[0])  # planning it has checked all there is
            return
        position = self.group.positions[self.call.rank]
        if agreement.is_simple and offer.out is None:
            offers = [Offer(offer.rule, None, [], None, is_remote=True)] * self.group.size
            offers[position] = offer
            for job in perform_on(agreement.column(self.values), offers):
                job()
            self.result = offer.result
            return
        offers = agreement.offers(self.values)
        for index, column in moved.items():
            if type(column) is list:  # replicas that differ
                for each, leaf in zip(offers, column, strict=True):
                    each.leaves[index] = leaf
        offer.leaves, offers[position] = offers[position].leaves.copy(), offer
        for job in perform(offers):
            job()
        self.result, offer.result, offer.leaves = offer.result, None, []
        if not moved:
            return
        results, structure = trees.flatten(self.result)
        if results:  # some rules give only the root any, or nobody
            for index, result in moved.items():
                results[index] = _into(offer.out, index, result)
            self.result = trees.unflatten(structure, results)


def _into(out: list[Any] | None, index: int, result: Any) -> Any:
    if out is None:
        return result
    if result is not out[index]:
        np.copyto(out[index], result)
    return out[index]
