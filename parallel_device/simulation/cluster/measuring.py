"""Measuring this machine's device threads as a cluster."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import parallel_device as pdev
from parallel_device.simulation.cluster.cluster import Cluster

MAX_DEVICES = 256
_LARGEST = 32 << 20  # bytes on one device
_ALL_ARRAYS = 512 << 20  # bytes of one array on every device
_ROUNDS = 5
_ROUND_SECONDS = 0.004
_MATRIX = 512


def measure(devices: int) -> Cluster:
    """Time all-reduces, a matrix product and a copy, with all the devices at work at once."""
    largest = min(_LARGEST, _ALL_ARRAYS // devices)
    sizes = [1 << power for power in range(3, largest.bit_length())]
    with pdev.ParallelDevice(devices) as device:
        seconds = [device.collect(_all_reduce_seconds, size)[0] for size in sizes]
        flops = device.collect(_flop_rate)[0]
        memory_bandwidth = device.collect(_memory_bandwidth, largest)[0]
    network = Cluster.fit(sizes, seconds, devices=devices)
    return dataclasses.replace(network, flops=flops, memory_bandwidth=memory_bandwidth)


def _all_reduce_seconds(size: int) -> float:
    return _seconds(partial(pdev.all_reduce, np.ones(size // 4, np.float32)))


def _flop_rate() -> float:
    a, b, out = np.ones((3, _MATRIX, _MATRIX))
    return 2 * _MATRIX**3 / _seconds(partial(np.dot, a, b, out))


def _memory_bandwidth(size: int) -> float:
    source, target = np.ones((2, size // 8))
    return 2 * source.nbytes / _seconds(partial(np.copyto, target, source))


def _seconds(call: Callable[[], object]) -> float:
    """The median over rounds of the slowest device's time for one call. All devices agree on it."""

    def one_round(repeats: int) -> float:
        pdev.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return float(pdev.all_reduce((time.perf_counter() - start) / repeats, "max"))

    one_round(1)  # the first call pays for fresh memory
    repeats = 1 + int(_ROUND_SECONDS / max(one_round(1), 1e-6))
    return statistics.median(one_round(repeats) for _ in range(_ROUNDS))
