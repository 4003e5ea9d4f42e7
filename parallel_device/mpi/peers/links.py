"""Moving bytes within a group: by MPI's collectives if it has a communicator, or else in pairs.

Each method starts the work and returns its requests. Sizes are in bytes, and by position.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from parallel_device.mpi.peers.network import Network, as_bytes, blocks
from parallel_device.rules import arrays
from parallel_device.rules.leaves import Array
from parallel_device.rules.mesh import Group

MOST_BYTES = 2**31 - 1  # in one buffer of a collective, whose offsets may be C ints


class Link:
    """One member's way to the others. A group moves one array at a time, so order is enough."""

    def __init__(self, network: Network, group: Group, tags: Sequence[int]) -> None:
        self._network = network
        self._group = group
        self._tags = tags  # with which each member sends, to keep its groups apart
        self.size = group.size
        self.position = group.positions[network.rank]

    def for_buffers_of(self, nbytes: int) -> "Link":
        """The best link for a transfer. All members must give the same size."""
        if nbytes > MOST_BYTES or self._network.communicator(self._group) is None:
            return self
        return CollectiveLink(self._network, self._group, self._tags)

    def others(self) -> list[int]:
        """The other positions, beginning with the next, so that not all send to one at once."""
        return [*range(self.position + 1, self.size), *range(self.position)]

    def send(self, to: int, array: Array) -> list[Any]:
        """Send any array."""
        rank, tag = self._group.ranks[to], self._tags[self.position]
        return [self._network.collectives.Isend(block, rank, tag) for block in blocks(array)]

    def receive(self, source: int, target: Array) -> list[Any]:
        """Fill a contiguous array."""
        rank, tag = self._group.ranks[source], self._tags[source]
        return [self._network.collectives.Irecv(block, rank, tag) for block in blocks(target)]

    def broadcast(self, array: Array, root: int) -> list[Any]:
        """Copy the root's array into the others'."""
        if self.position != root:
            return self.receive(root, array)
        return [request for other in self.others() for request in self.send(other, array)]

    def all_gather(self, array: Array, sizes: list[int]) -> list[Any]:
        """Fill the other members' parts of an array in which each has filled its own."""
        parts, requests = arrays.cut(as_bytes(array), 0, sizes), []
        for other in self.others():
            requests += self.receive(other, parts[other]) + self.send(other, parts[self.position])
        return requests

    def all_to_all(
        self, source: Array, sent: list[int], target: Array, received: list[int]
    ) -> list[Any]:
        """Trade parts with the other members. This one's own is left out."""
        outgoing = arrays.cut(as_bytes(source), 0, sent)
        incoming, requests = arrays.cut(as_bytes(target), 0, received), []
        for other in self.others():
            requests += self.receive(other, incoming[other]) + self.send(other, outgoing[other])
        return requests


class CollectiveLink(Link):
    """It leaves the choice of algorithm and network to the site's MPI."""

    def __init__(self, network: Network, group: Group, tags: Sequence[int]) -> None:
        super().__init__(network, group, tags)
        self._communicator = network.communicator(group)

    def broadcast(self, array: Array, root: int) -> list[Any]:
        return [self._communicator.Ibcast(as_bytes(array), root)]

    def all_gather(self, array: Array, sizes: list[int]) -> list[Any]:
        in_place = self._network.mpi.IN_PLACE
        return [self._communicator.Iallgatherv(in_place, [as_bytes(array), sizes])]

    def all_to_all(
        self, source: Array, sent: list[int], target: Array, received: list[int]
    ) -> list[Any]:
        outgoing = [as_bytes(source), self._but_own(sent)]
        return [
            self._communicator.Ialltoallv(outgoing, [as_bytes(target), self._but_own(received)])
        ]

    def _but_own(self, sizes: list[int]) -> tuple[list[int], list[int]]:
        counts = sizes.copy()
        counts[self.position] = 0
        return counts, [0, *itertools.accumulate(sizes[:-1])]
