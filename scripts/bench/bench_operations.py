"""How the cost of started operations grows with their number, and what they hold on to."""

import statistics
import tracemalloc
from functools import partial

import numpy as np
from harness import figure, race, seconds, size, timed

import parallel_device as pdev
from parallel_device.simulation import Cluster, Simulator


def collectives(count):
    """Of many sizes and begun at many times, so that in a simulator no two end together."""
    started = []
    for number in range(count):
        started.append(pdev.start(pdev.all_reduce, np.ones(1 + number % 97)))
        pdev.work(1e-9)
    for operation in reversed(started):
        operation.wait()


def messages(count):
    other = 1 - pdev.rank()
    started = [pdev.start(pdev.recv, other, tag=tag) for tag in range(count)]
    started += [pdev.start(pdev.send, 1.0, other, tag=tag) for tag in reversed(range(count))]
    for operation in started:
        operation.wait()


def rows():
    cluster = Cluster(latency="5 us", bandwidth="1 GB/s")
    for where, device in (
        ("threads", pdev.ParallelDevice(2)),
        ("simulated", Simulator(2, cluster=cluster)),
    ):
        with device:
            for step in collectives, messages:
                yield growth(f"{step.__name__}, {where}", partial(device.execute, step))
    yield held_after_the_end()


def growth(what, run):
    times = race({count: timed(partial(run, count)) for count in (1000, 10_000)}, 7)
    ratio = statistics.median(many / few for few, many in zip(*times.values(), strict=True))
    row = figure(f"10,000 open against 1,000: {what}", ratio, "{:.1f} times".format, ("<", 13))
    return row._replace(peer=f"{seconds(statistics.median(times[10_000]) / 10_000)} each")


def held_after_the_end():
    def step():
        for _ in range(100):
            pdev.start(pdev.all_reduce, np.ones(1_000_000)).wait()
        pdev.barrier()
        return tracemalloc.get_traced_memory()[0]

    with pdev.ParallelDevice(2) as device:
        tracemalloc.start()
        try:
            held = max(device.collect(step))
        finally:
            tracemalloc.stop()
    return figure("Held in a step after 100 dropped operations of 8 MB", held, size, ("<", 1e5))
