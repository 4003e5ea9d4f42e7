"""The MPI backend on 2 ranks of this machine."""

import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import large_groups
import mpi_calls
import numpy as np
from harness import figure, race, seconds, timed, versus
from mpi_calls import ITERATIONS, MIB
from threadpoolctl import threadpool_limits

import parallel_device as pdev
from parallel_device.mpi import MpiDevice


def rows():
    yield start_up()
    with MpiDevice(2) as device:
        yield from pure_python(device)
        yield from small_calls(device)
        yield from large_calls(device)
        yield from solver(device)
        yield from captured_table(device)
        yield empty_step(device)
        yield from idle(device)
    yield from map(host_time, (2, 8, 32))
    yield from map(own_work, (10, 100, 1000, 10_000))


def start_up():
    def until_the_first_result():
        start = time.perf_counter()
        with MpiDevice(2) as device:
            device.collect(int)
            return time.perf_counter() - start

    times = race({"ours": until_the_first_result}, 3)["ours"]
    return figure("Start-up, to the first step's end", statistics.median(times), seconds, ("<", 2))


def squares(first, stride, count=4_000_000):
    return sum(n * n % 7 for n in range(first, count, stride))


def pure_python(device):
    """A process pool shows how much two processes can gain on this machine at all."""

    def ours():
        return device.collect(lambda f: pdev.all_reduce(f(pdev.rank(), 2)), squares)[0]

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        calls = {
            "ours": ours,
            "serial": partial(squares, 0, 1),
            "a process pool": lambda: sum(pool.map(squares, [0, 1], [2, 2])),
        }
        assert len({call() for call in calls.values()}) == 1
        times = race({name: timed(call) for name, call in calls.items()}, 21)
    yield versus("Pure-Python loop", times, "serial", (">=", 1.7))
    yield versus("Pure-Python loop", times, "a process pool")


def beside_mpi4py(device, *case, rounds=9, **others):
    """Both have a process for each core, and mpi4py's are bound to theirs."""

    def theirs():
        command = ["mpiexec", "-n", 2, "-bind-to", "core", sys.executable, mpi_calls.__file__]
        settings = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        return float(subprocess.check_output([*map(str, (*command, *case))], env=settings))

    def ours():
        return device.collect(mpi_calls.measure_ours, *case)[0]

    return race({"ours": ours, "mpi4py": theirs} | others, rounds)


def small_calls(device):
    for what, name in [
        ("All-reduce of a float", "float"),
        ("Round trip of a float", "message of a float"),
        ("Round trip of an array of 32 B", "message of an array"),
    ]:
        yield versus(what, beside_mpi4py(device, name, 32, 5000), "mpi4py", (">=", 1 / 3))


def large_calls(device):
    for name in "all-reduce", "all-reduce with `out=`", "all-gather", "broadcast", "all-to-all":
        for mib in 1, 4, 16, 64:
            times = beside_mpi4py(device, name, mib * MIB, max(8, 256 // mib), rounds=7)
            yield versus(f"{name.capitalize()}, {mib} MiB", times, "mpi4py", (">=", 0.8))


def solver(device):
    for system, what in ("diagonal", "a diagonal system"), ("poisson", "Poisson's equation"):
        for unknowns, peer, target in (40_000, "one core", 1), (160_000, "mpi4py", 0.8):
            alone = {"one core": timed(mpi_calls.serial(system, unknowns), 3)}
            with threadpool_limits(1):
                times = beside_mpi4py(device, system, unknowns, 5, **alone)
            each = {name: np.divide(spent, ITERATIONS) for name, spent in times.items()}
            title = f"An iteration of conjugate gradients, {what}, {unknowns:,} unknowns"
            yield versus(title, each, peer, (">=", target))


def captured_table(device):
    """The table must reach the workers either way, so `replicate` is timed too, or once for all."""

    def look_up(table):
        return device.map(lambda rows: table[rows].sum(axis=1), indices)

    table = np.ones((50_000_000 // 8 // 50, 50))
    indices = np.random.default_rng(0).integers(len(table), size=2_000_000)
    calls = {
        "ours": partial(look_up, table),
        "a new tensor": lambda: look_up(device.replicate(table)),
        "a tensor that is there": partial(look_up, device.replicate(table)),
    }
    times = race({name: timed(call) for name, call in calls.items()})
    for peer in list(calls)[1:]:
        yield versus("`map` with a captured table of 50 MB", times, peer, (">=", 1 / 1.5))


def host_time(ranks):
    def sum_often(count):
        for _ in range(count):
            pdev.all_reduce(1.0)

    def cpu_time(count):
        start = time.process_time()
        device.execute(sum_often, count)
        return time.process_time() - start

    with MpiDevice(ranks, start_timeout=120) as device:
        times = race({"ours": partial(cpu_time, 1000), "for 10": partial(cpu_time, 10)}, 5)
    what = f"The host's CPU time for 1,000 all-reduces on {ranks} ranks"
    return versus(what, times, "for 10", (">=", 0.5))


def own_work(ranks):
    call = large_groups.all_reduce(list(map(float, range(ranks))))
    times = race({"ours": timed(call, 20_000 // ranks)})["ours"]
    what = f"A rank's own work for an all-reduce of a float on {ranks:,} ranks"
    return figure(what, statistics.median(times), seconds)


def empty_step(device):
    times = race({"ours": timed(partial(device.execute, lambda: None), 200)})["ours"]
    return figure("Empty step", statistics.median(times), seconds, ("<", 1e-3))


def idle(device, pause=3):
    def wait_for_the_other():
        before = time.process_time()
        time.sleep(pause * pdev.rank())
        pdev.barrier()
        return time.process_time() - before

    before = device.collect(time.process_time)
    time.sleep(pause)
    used = {"an idle rank": np.subtract(device.collect(time.process_time), before).max()}
    used[f"a rank that waits for {pause} s"] = device.collect(wait_for_the_other)[0]
    for who, spent in used.items():
        yield figure(f"Share of a core, {who}", spent / pause, "{:.2%}".format, ("<", 0.02))
