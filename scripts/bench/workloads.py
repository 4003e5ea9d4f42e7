"""Small jobs that use only released names. As a program, it runs those named on its input."""

import itertools
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
from harness import timed

import parallel_device as pdev
from parallel_device.mpi import MpiDevice
from parallel_device.simulation import Cluster, Simulator
from parallel_device.stress import explore

SMALL, MIB = np.ones(1, np.float32), np.ones(1 << 18, np.float32)
TREE = [np.ones(100, np.float32) for _ in range(50)]
CLUSTER = Cluster(latency="5 us", bandwidth="25 GB/s", devices_per_node=8)


def from_the_host(devices, call, repeats, kind=pdev.ParallelDevice):
    with kind(devices) as device:
        call(device)
        return timed(partial(call, device), repeats)()


def in_a_step(devices, call, repeats, kind=pdev.ParallelDevice):
    def step():
        call()
        pdev.barrier()
        return timed(call, repeats)()

    with kind(devices) as device:
        return max(device.collect(step))


def empty_step(device):
    device.execute(lambda: None)


def whole_way(device):
    device.concatenate(device.execute(pdev.all_reduce, device.split(MIB[:64])))


def submitted_step(device):
    device.submit(lambda: None).result()


def mapped(device):
    device.map(np.sqrt, MIB, chunk_rows=4096)


def failed_step(device):
    try:
        device.execute(lambda: pdev.all_reduce(1 // pdev.rank()))
    except ZeroDivisionError:
        return
    raise AssertionError("the step did not fail")


def round_the_ring():
    rank, size = pdev.rank(), pdev.size()
    pdev.send(SMALL, (rank + 1) % size)
    pdev.recv((rank - 1) % size)


def whole_run(devices, calls):
    def run():
        with simulated(devices) as device:
            device.execute(lambda: [pdev.all_reduce(SMALL) for _ in range(calls)][-1])

    return timed(run)()


def stress_run():
    def program(device):
        return device.collect(lambda: [pdev.all_reduce(number) for number in range(10)])

    report = explore(program, devices=3, runs=40)
    return report.seconds / report.runs


def python_calls(run):
    """How many Python functions `run(device)` calls, on the host and two devices together."""
    calls = itertools.count()

    def count(frame, event, argument):
        if event == "call":
            next(calls)

    threading.setprofile(count)
    with pdev.ParallelDevice(2) as device:
        threading.setprofile(None)
        run(device)
        sys.setprofile(count)
        before = next(calls)
        run(device)
        sys.setprofile(None)
        return next(calls) - before - 1


def calls_of_an_all_reduce():
    def step(count):
        for _ in range(count):
            pdev.all_reduce(SMALL)

    few, many = (python_calls(lambda device, n=n: device.execute(step, n)) for n in (100, 1100))
    return round((many - few) / 2000, 1)


summed = partial(partial, pdev.all_reduce)
simulated = partial(Simulator, cluster=CLUSTER)
TIMES = {
    "Empty step": partial(from_the_host, 2, empty_step, 1000),
    "Empty step, 8 devices": partial(from_the_host, 8, empty_step, 400),
    "Submitted step": partial(from_the_host, 2, submitted_step, 400),
    "Failed step": partial(from_the_host, 2, failed_step, 200),
    "`split`, all-reduce and `concatenate`": partial(from_the_host, 2, whole_way, 400),
    "`map` in 64 chunks": partial(from_the_host, 2, mapped, 40),
    "All-reduce, 4 B": partial(in_a_step, 2, summed(SMALL), 2000),
    "All-reduce, 4 B, 8 devices": partial(in_a_step, 8, summed(SMALL), 400),
    "All-reduce of a float": partial(in_a_step, 2, summed(1.0), 2000),
    "All-reduce of a float, 8 devices": partial(in_a_step, 8, summed(1.0), 400),
    "All-reduce, 1 MiB": partial(in_a_step, 2, summed(MIB), 500),
    "All-reduce, 16 MiB": partial(in_a_step, 2, summed(np.tile(MIB, 16)), 40),
    "All-reduce of 50 gradients": partial(in_a_step, 2, summed(TREE), 300),
    "All-reduce of 50 gradients, 8 devices": partial(in_a_step, 8, summed(TREE), 60),
    "All-gather, 8 B": partial(in_a_step, 2, partial(pdev.all_gather, SMALL), 1500),
    "All-to-all, 256 B": partial(in_a_step, 2, partial(pdev.all_to_all, MIB[:64]), 1000),
    "Barrier": partial(in_a_step, 2, pdev.barrier, 2000),
    "Send and receive": partial(in_a_step, 2, round_the_ring, 1500),
    "Simulated all-reduce, 64 devices": partial(in_a_step, 64, summed(SMALL), 30, simulated),
    "100 simulated all-reduces, 1,024 devices": partial(whole_run, 1024, 100),
    "Simulated messages, 64 devices": partial(in_a_step, 64, round_the_ring, 10, simulated),
    "Stress run": stress_run,
    "MPI, empty step": partial(from_the_host, 2, empty_step, 150, MpiDevice),
    "MPI, all-reduce, 4 B": partial(in_a_step, 2, summed(SMALL), 200, MpiDevice),
}
COUNTS = {
    "Python calls in an empty step": partial(python_calls, empty_step),
    "Python calls in an all-reduce, for each device": calls_of_an_all_reduce,
    "Python calls from `split` to `concatenate`": partial(python_calls, whole_way),
}

if __name__ == "__main__":
    assert Path(pdev.__file__).is_relative_to(sys.argv[1]), f"{pdev.__file__} was imported"
    for line in sys.stdin:
        print((TIMES | COUNTS)[line.strip()](), flush=True)
