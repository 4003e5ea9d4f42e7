"""The host's side of one step on MPI: it tells the workers what to move, and moves nothing."""

import threading
from collections.abc import Sequence
from typing import Any

from parallel_device.host.tensors.variable import are_alike
from parallel_device.mpi.host.job import Job
from parallel_device.mpi.wire import pieces
from parallel_device.mpi.wire.packing import unpack
from parallel_device.mpi.wire.pieces import Orders
from parallel_device.mpi.wire.requests import History
from parallel_device.rules import reductions
from parallel_device.rules.arrays import Jobs
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.matching.transport import Transport
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.state import Value

_TAGS = 32_000  # MPI promises no more


class MpiTransport(Transport):
    """The host's state for one step. Each entry belongs to one rank's proxy, or to a meeting."""

    workers = 1

    def __init__(self, job: Job, committed: int, abandoned: list[int], can_assign: bool) -> None:
        self.job = job
        self.serial = next(job.numbers)
        self.histories = [History(self.serial, committed, serial) for serial in abandoned]
        self.can_assign = can_assign
        self.stacks: dict[int, tuple[stacks.Site, ...]] = {}
        self.orders: dict[int, Orders] = {}
        self._large: dict[Group, list[int]] = {}  # a group has one meeting at a time
        self._comparing = threading.Lock()  # guards `_differs`
        self._differs: dict[int, bool] = {}

    def apply(self, group: Group, offers: Sequence[Offer]) -> Jobs:
        self._large[group] = pieces.even_out(group.ranks, offers)
        return super().apply(group, offers)

    def deliver(
        self, group: Group, offers: Sequence[Offer], operations: Sequence[Operation[Any]]
    ) -> bool:
        ranks, large = group.ranks, self._large.pop(group, [])
        if large and operations[0].error is None:
            tag = self.next_tag()
            if isinstance(offers[0].rule, reductions.Reduction):
                weights = None if offers[0].own is None else [offer.own for offer in offers]
                self.orders |= dict.fromkeys(ranks, Orders(tag, [], large, weights))
            else:
                sends = pieces.sends(ranks, offers).items()
                self.orders |= {rank: Orders(tag, parts, [], None) for rank, parts in sends}
        return True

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
