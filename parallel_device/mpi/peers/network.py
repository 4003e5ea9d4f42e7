"""Packets and transfers between ranks. In a step no MPI call blocks, so any wait can be ended."""

import itertools
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Generator
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from parallel_device.rules.leaves import Array
from parallel_device.rules.mesh import Group, Mesh
from parallel_device.rules.rule import QUIET

T = TypeVar("T")
Transfer: TypeAlias = Generator[list[Any], None, T]
"""It yields MPI requests, and goes on when they are complete."""

ROUND, MESSAGE, RECEIPTS = range(3)
"""The kinds of packet, with one of which each begins."""

BLOCK_BYTES = 16 << 20  # in one MPI message, whose count may be a C int
_MOST_COMMUNICATORS = 64  # MPICH has room for about 2,000, of which device code may want some


class Listener(Protocol):
    """The step to which packets go."""

    def hear(self, source: int, content: tuple[Any, ...]) -> None:
        """Take in a packet."""

    def expects_packets(self) -> bool:
        """Whether a packet could let some call go on."""

    def forget(self) -> None:
        """No more packets will come."""


class Network:
    """One rank's end. Its owner lets in one thread at a time, which guards every field.

    Any thread may look at `events` and `transfers` for a hint.
    A packet is a small tuple that belongs to one step. Between two ranks, they keep their order.
    """

    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi
        world = mpi.COMM_WORLD
        self.rank: int = world.rank
        # Each kind of traffic has a communicator, so that no tags clash, nor any of device code's.
        self._packets, self.messages, self.collectives = (world.Dup() for _ in range(3))
        self._communicators: dict[str, Any] = {}  # by the group's key
        self._status = mpi.Status()
        self._sending: deque[Any] = deque()  # the requests of packets that have yet to leave
        self._held_up: dict[int, deque[Any]] = {}  # by sender: a slow packet and those behind it
        self.transfers: dict[Transfer[None], list[Any]] = {}  # each with the requests it waits for
        self.parcels: dict[int, list[Any]] = {}  # by tag, the sends of unread messages
        tags: int = world.Get_attr(mpi.TAG_UB)
        self._parcel_tags = (number % tags for number in itertools.count())
        self.events = 0  # counts what has been sent, received or moved
        self._departures = self._arrivals = 0  # of packets, and of the blocks of parcels
        # The current step:
        self._serial = 0
        self._listener: Listener | None = None
        self.sent: defaultdict[int, int] = defaultdict(int)  # how many packets, by rank
        self.received: defaultdict[int, int] = defaultdict(int)
        self._early: list[Any] = []  # packets of a step that has not begun here
        # Failed steps:
        self._failed = 0  # the serial of the last
        self.unsettled = 0  # how many have yet to be cleared away
        self.on_settled: Callable[[], object] | None = None

    def split(self, mesh: Mesh) -> None:
        """Make communicators for the groups along the mesh's axes. All ranks call it together.

        It blocks, and so is done before any step. Other groups do without one.
        """
        while self._communicators:
            self._communicators.popitem()[1].Free()
        axes = [axis for axis, size in mesh.axes.items() if size > 1]
        parts = (itertools.combinations(axes, count) for count in range(1, len(axes)))
        for over in [None, *itertools.islice(itertools.chain(*parts), _MOST_COMMUNICATORS)]:
            group = mesh.group(self.rank, over)
            made = self.collectives.Split(group.ranks[0], group.positions[self.rank])
            self._communicators[group.key] = made

    def communicator(self, group: Group) -> Any:
        """The group's communicator, or `None` if it has none."""
        return self._communicators.get(group.key)

    def begin(self, serial: int, listener: Listener) -> None:
        """Go on to a step. The earlier ones have succeeded, or been settled."""
        self._drop_listener()
        self._serial, self._listener = serial, listener
        self.sent, self.received = defaultdict(int), defaultdict(int)
        self._release_parcels()
        early, self._early = self._early, []
        for packet in early:
            self._hand_over(packet)
        self.drain()  # or receipts would pile up at a rank that only sends

    def send(self, to: int, content: tuple[Any, ...]) -> None:
        """Send a packet of plain data."""
        self.sent[to] += 1
        self._departures += 1
        self.events += 1
        request = self._packets.Isend(pickle.dumps((self._serial, self.rank, content), 5), to)
        if not request.Test():
            self._sending.append(request)

    def offer_parcel(self, to: int, leaves: list[Array]) -> int:
        """Offer a message's large arrays, which stay here until they are asked for by their tag."""
        tag = next(tag for tag in self._parcel_tags if tag not in self.parcels)
        parts = [block for leaf in leaves for block in blocks(leaf)]
        self.parcels[tag] = [self.messages.Isend(block, to, tag) for block in parts]
        self._departures += len(parts)
        return tag

    def take_parcel(self, tag: int, source: int, leaves: list[Array]) -> list[Any]:
        """Start to fill these arrays with a message's."""
        parts = [block for leaf in leaves for block in blocks(leaf)]
        self._arrivals += len(parts)
        return [self.messages.Irecv(block, source, tag) for block in parts]

    def release_parcel(self, tag: int) -> None:
        """Keep a parcel moving until it is gone, now that it has been asked for."""
        self.run(_awaited(self.parcels.pop(tag)))

    def run(self, transfer: Transfer[None]) -> None:
        """Take a transfer as far as it goes now. `poll` does the rest."""
        self.events += 1
        requests = QUIET.copy().run(next, transfer, None)
        if requests is None:
            self.transfers.pop(transfer, None)
        else:
            self.transfers[transfer] = requests

    def poll(self) -> bool:
        """Deal with one packet and all transfers, and return whether anything has happened."""
        before = self.events
        # Over TCP, MPICH 5.0 never completes an `Irecv` from any source of what has come already.
        if found := self._packets.Improbe(status=self._status):
            self._receive(found, self._status.source, bytearray(self._status.count))
        while self._sending and self._sending[0].Test():
            self._sending.popleft()
            self.events += 1
        if self.transfers:
            for transfer, requests in list(self.transfers.items()):
                if self.mpi.Request.Testall(requests):
                    self.run(transfer)
        return self.events != before

    def drain(self) -> bool:
        """Poll until nothing more comes, and return whether anything has happened."""
        before = self.events
        # A probe that finds nothing is what makes MPI fetch the next packet.
        while self.poll() or self.poll():
            pass
        return self.events != before

    # Any thread may ask these two, and the answer may be out of date.

    def has_requests(self) -> bool:
        """Whether MPI has anything of ours to move."""
        return bool(self.transfers or self._sending or self.parcels)

    def needs_polling(self) -> bool:
        """Whether anything is unfinished."""
        listener = self._listener
        return self.has_requests() or (listener is not None and listener.expects_packets())

    def settle(self, serial: int) -> None:
        """Clear away a failed step, which posts no more calls. Every rank must do so too."""
        self._failed = serial
        self.unsettled += 1
        if self.unsettled == 1:
            self.run(self._settling())

    def _receive(self, found: Any, source: int, data: bytearray) -> None:
        self.events += 1
        request = found.Irecv(data)
        if source in self._held_up:
            self._held_up[source].append((request, data))
        elif request.Test():
            self._arrivals += 1
            self._hand_over(pickle.loads(data))
        else:
            self._held_up[source] = deque([(request, data)])
            self.run(self._catching_up(source))

    def _catching_up(self, source: int) -> Transfer[None]:
        while self._held_up[source]:
            request, data = self._held_up[source].popleft()
            yield [request]
            self._arrivals += 1
            self._hand_over(pickle.loads(data))
        del self._held_up[source]

    def _hand_over(self, packet: tuple[int, int, tuple[Any, ...]]) -> None:
        serial, source, content = packet
        if serial == self._serial and self._listener is not None:
            self.received[source] += 1
            self._listener.hear(source, content)
        elif serial > max(self._serial, self._failed):
            self._early.append(packet)

    def _settling(self) -> Transfer[None]:
        """Serve the others until nothing is under way anywhere, and then forget the step.

        A collective on which one member has seen all agree is thus carried out by all. Ranks count
        at different moments, so it takes two equal counts in a row to show that all is still.
        """
        yield []  # so that it is among the transfers when it counts them
        while self.unsettled:
            self._release_parcels()
            counts: list[int] = []
            while True:
                yield from self._discarding_parcels()
                busy = len(self.transfers) - 1 + len(self._sending)
                totals = np.array([busy, self._departures, self._arrivals], np.int64)
                yield [self._packets.Iallreduce(self.mpi.IN_PLACE, totals)]
                earlier, counts = counts, totals.tolist()
                if counts == earlier and counts[0] == 0 and counts[1] == counts[2]:
                    break
            self._drop_listener()
            self._early = [packet for packet in self._early if packet[0] > self._failed]
            self.unsettled -= 1
        waiting, self.on_settled = self.on_settled, None
        if waiting is not None:
            waiting()

    def _discarding_parcels(self) -> Transfer[None]:
        while found := self.messages.Improbe(status=self._status):
            self._arrivals += 1
            yield [found.Irecv(np.empty(self._status.count, np.uint8))]

    def _drop_listener(self) -> None:
        if self._listener is not None:
            self._listener.forget()
            self._listener = None

    def _release_parcels(self) -> None:
        for tag in list(self.parcels):
            self.release_parcel(tag)


def as_bytes(array: Array) -> Array:
    """A flat view of a contiguous array's memory, or else of a contiguous copy."""
    return array.ravel().view(np.uint8)


def blocks(array: Array) -> list[Array]:
    """`as_bytes`, in pieces that each fit an MPI message."""
    data = as_bytes(array)
    return [data[start : start + BLOCK_BYTES] for start in range(0, data.size, BLOCK_BYTES)]


def _awaited(requests: list[Any]) -> Transfer[None]:
    yield requests
