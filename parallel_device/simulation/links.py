"""What one round of simultaneous messages costs on a cluster's links."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from parallel_device.rules.leaves import Array
from parallel_device.simulation.cluster.cluster import Cluster


class Phase(NamedTuple):
    """Part of a transfer, as it would go with the links to itself."""

    latency: float
    seconds: float  # that the busiest link is busy
    shares: dict[int, float]  # for each link that it uses, the part of that time that it is busy
    senders: Array
    sent: Array  # the bytes from each of them


class Links:
    """The links of a cluster with so many devices. Each has a number, and goes one way."""

    def __init__(self, cluster: Cluster, devices: int, slowdowns: Mapping[int, float]) -> None:
        self.cluster = cluster
        self.nodes = np.arange(devices) // min(cluster.devices_per_node or devices, devices)
        self._slowdowns = np.ones(devices)
        self._slowdowns[list(slowdowns)] = list(slowdowns.values())
        self._curve = None if cluster.curve is None else np.array(cluster.curve).T

    def phase(
        self, sources: ArrayLike, targets: ArrayLike, sizes: ArrayLike, rounds: int = 1
    ) -> Phase:
        """`rounds` times over, each source sends so many bytes to its target, all at once."""
        source, target, size = np.broadcast_arrays(np.atleast_1d(sources), targets, sizes)
        return self._phase(source, target, size, self._busy(size), rounds)

    def exchange(self, ranks: Array, sources: Array, targets: Array, sizes: Array) -> Phase:
        """Each of `ranks` sends to each other one: these bytes, by position, or an empty message.

        A few messages for each rank stand for all the empty ones. One to its neighbour keeps the
        links as busy. Those to the lowest and the highest rank have the longest latency.
        """
        own, idle = np.sort(ranks), self._busy(np.zeros(len(ranks)))
        source = np.concatenate([ranks[sources], own, own, own])
        ends = np.repeat(own[[0, -1]], len(own))
        target = np.concatenate([ranks[targets], np.roll(own, 1), ends])
        not_busy = np.zeros(len(ends))
        busy = np.concatenate([self._busy(sizes) - idle[0], idle * (len(own) - 1), not_busy])
        return self._phase(source, target, np.pad(sizes, (0, 3 * len(own))), busy, 1)

    def _phase(self, source: Array, target: Array, size: Array, busy: Array, rounds: int) -> Phase:
        cluster, count = self.cluster, len(self.nodes)
        remote = source != target
        source, target, size = source[remote], target[remote], size[remote].astype(float)
        if not len(source) or not rounds:
            return Phase(0.0, 0.0, {}, source[:0], size[:0])
        crosses = self.nodes[source] != self.nodes[target]
        slowdown = np.maximum(self._slowdowns[source], self._slowdowns[target])
        latencies = np.where(crosses, cluster.node_latency or cluster.latency, cluster.latency)

        on_device = busy[remote]
        on_node = size[crosses] / (cluster.node_bandwidth or cluster.bandwidth)
        out_and_in = (
            (source, on_device * self._slowdowns[source]),
            (target, on_device * self._slowdowns[target]),
            (self.nodes[source[crosses]], on_node),
            (self.nodes[target[crosses]], on_node),
        )
        used = np.concatenate([ends + i * count for i, (ends, _) in enumerate(out_and_in)])
        links, which = np.unique(used, return_inverse=True)
        load = np.bincount(which, np.concatenate([seconds for _, seconds in out_and_in]))
        longest = float(load.max())
        shares = (
            dict(zip(links.tolist(), (load / longest).tolist(), strict=True)) if longest else {}
        )
        senders, which = np.unique(source, return_inverse=True)
        latency = float((latencies * slowdown).max())
        sent = rounds * np.bincount(which, size)
        return Phase(rounds * latency, rounds * longest, shares, senders, sent)

    def _busy(self, size: Array) -> Array:
        """The seconds for which messages of these sizes occupy a device's link."""
        cluster = self.cluster
        if self._curve is None:
            return size / cluster.bandwidth
        sizes, times = self._curve
        beyond = np.maximum(size - sizes[-1], 0) / cluster.bandwidth
        busy: Array = np.maximum(np.interp(size, sizes, times) - cluster.latency, 0) + beyond
        return busy
