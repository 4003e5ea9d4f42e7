"""How the members of a collective find each other, without the host.

Each member counts its collectives in each group, and those with the same count belong together.
In each round a member passes all the headers that it has to the member so many places before it,
so everybody has everybody's after log2(size) rounds. Equal headers travel as one.
"""

import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from device_thread.errors import Cancelled
from parallel_device.mpi.peers import leaves
from parallel_device.mpi.peers.arrivals import Arrival
from parallel_device.mpi.peers.headers import Agreement, Header
from parallel_device.mpi.peers.network import ROUND, Network, Transfer
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.failures.stacks import Site
from parallel_device.runtime.waits import Waits

_REMEMBERED = 256  # headers, and agreements, of one group


class Series:
    """The collectives of one group in one step. They are agreed in order, and carried out so."""

    def __init__(self, group: Group, tag: int) -> None:
        self.group = group
        self.tag = tag
        # The device's own. Each key has the id of a site's code, which the entry keeps alive.
        self.headers: dict[object, tuple[Header, Site]] = {}
        # The rest belongs to whoever has the network. `agreed` is also read without it.
        self.posted = self.agreed = 0
        self.open: dict[int, Arrival] = {}  # by count, those not yet agreed
        self.moving: deque[Arrival] = deque()
        self.agreements: dict[tuple[bytes, ...], Agreement] = {}


class Collectives:
    """One rank's collectives in one step. All but `prepare` is for whoever has the network."""

    def __init__(self, step: Waits, network: Network) -> None:
        self._step = step
        self._network = network
        self.series: dict[int, Series] = {}  # by the group's fingerprint; the device adds to it
        self.open_count = 0  # also read without the network
        # By group, count and round: what has come before its time.
        self._early: dict[tuple[int, int, int], tuple[list[bytes], list[bytes]]] = {}

    def prepare(self, call: CallRecord, group: Group, offer: Offer) -> Arrival:
        """On the device's thread, put its side of a collective in the form that travels."""
        series = self.series.get(group.fingerprint)
        if series is None:
            series = self.series[group.fingerprint] = Series(group, len(self.series))
        rule, site = offer.rule, call.site
        if not offer.leaves and rule.giver() not in (None, group.positions[call.rank]):
            offer.leaves, offer.structure = [0], None  # ignored, and quicker than an empty tree
        if offer.function is not None or _is_complex_product(offer):
            forms, values = leaves.encode_whole(offer.leaves)  # slices would not give the same
        else:
            forms, values = leaves.encode(offer.leaves, leaves.RIDES_BYTES / group.size)
        if offer.structure is not None or offer.own is not None or site is None:
            header = Header.of(offer, forms, site, series.tag)
        else:
            key = id(site[0]), site[1], offer.label, forms  # a code object is slow to hash
            known = series.headers.get(key)
            if known is not None and (known[0].rule is rule or known[0].rule == rule):
                header = known[0]
            else:
                header = Header.of(offer, forms, site, series.tag)
                _remember(series.headers, key, (header, site))
        return Arrival(call, self._step.topology, group, offer, header, pickle.dumps(values, 5))

    def post(self, arrival: Arrival) -> None:
        """Begin the rounds."""
        series = self.series[arrival.group.fingerprint]
        count = series.posted
        series.posted += 1
        series.open[count] = arrival
        self.open_count += 1
        self._go_on(series, count, arrival)

    def hear(self, content: tuple[Any, ...]) -> None:
        """Take in what another member has sent in a round."""
        _, fingerprint, count, known, headers, values = content
        series = self.series.get(fingerprint)
        arrival = None if series is None else series.open.get(count)
        if series is None or arrival is None or len(arrival.headers) != known:
            self._early[fingerprint, count, known] = headers, values
        else:
            _learn(arrival, headers, values)
            self._go_on(series, count, arrival)

    def unagreed(self) -> Iterator[tuple[int, Arrival]]:
        """The collectives that some member may have yet to come to, each with its count."""
        for series in list(self.series.values()):
            yield from series.open.items()

    def withdraw(self, agreed: Mapping[int, int]) -> None:
        """Cancel the device's operations, but for those that a failed member has seen `agreed`.

        The rank still plays its part in all of them, since any member may yet see them agreed.
        """
        for count, arrival in self.unagreed():
            if count >= agreed.get(arrival.group.fingerprint, 0):
                arrival.return_buffers()
                if not arrival.done:
                    arrival.error = Cancelled
                    self._step.complete([arrival])

    def _go_on(self, series: Series, count: int, arrival: Arrival) -> None:
        group = series.group
        size, position = group.size, group.positions[arrival.call.rank]
        while (known := len(arrival.headers)) < size:
            headers, values = arrival.headers[: size - known], arrival.values[: size - known]
            packet = ROUND, group.fingerprint, count, known, _short(headers), _short(values)
            self._network.send(group.ranks[position - known], packet)
            news = self._early.pop((group.fingerprint, count, known), None)
            if news is None:
                return
            _learn(arrival, *news)
        del series.open[count]
        self.open_count -= 1
        series.agreed += 1
        arrival.values = arrival.values[-position:] + arrival.values[:-position]
        arrival.agreement = self._agreement(series, arrival, position)
        if not arrival.agreement.moves:
            self._step.complete([arrival])
            return
        self._step.set_under_way([arrival])
        series.moving.append(arrival)
        if len(series.moving) == 1:
            self._network.run(self._moving(series.moving))

    def _agreement(self, series: Series, arrival: Arrival, position: int) -> Agreement:
        key = tuple(_short(arrival.headers))
        agreement = series.agreements.get(key)
        if agreement is None:
            own = arrival.header
            parsed = {data: own if data == own.data else Header(data) for data in set(key)}
            in_order = arrival.headers[-position:] + arrival.headers[:-position]
            agreement = Agreement(self._network, series.group, [parsed[data] for data in in_order])
            if not agreement.has_own:  # those seldom recur, and may be long
                _remember(series.agreements, key, agreement)
        return agreement

    def _moving(self, queue: deque[Arrival]) -> Transfer[None]:
        while queue:
            yield from queue[0].transfer()
            self._step.complete([queue.popleft()])


def _learn(arrival: Arrival, headers: list[bytes], values: list[bytes]) -> None:
    known = len(arrival.headers)
    count = min(known, arrival.group.size - known)
    arrival.headers += headers * (count // len(headers))
    arrival.values += values * (count // len(values))


def _short(items: list[bytes]) -> list[bytes]:
    """One for all, if they are equal."""
    return items[:1] if items.count(items[0]) == len(items) else items


def _remember(cache: dict[Any, Any], key: object, value: object) -> None:
    if len(cache) >= _REMEMBERED:
        cache.clear()
    cache[key] = value


def _is_complex_product(offer: Offer) -> bool:
    return getattr(offer.rule, "op", None) in ("prod", "np.multiply") and any(
        hasattr(leaf, "dtype") and leaf.dtype.kind == "c" for leaf in offer.leaves
    )
