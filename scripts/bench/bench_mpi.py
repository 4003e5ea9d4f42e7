"""The MPI backend on 2 ranks of this machine."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from bench_core import MIB, mpi_all_reduce
from harness import figure, race, seconds, timed, versus

import parallel_device as pdev
from parallel_device.mpi import MpiDevice


def rows():
    yield start_up()
    with MpiDevice(2) as device:
        yield from pure_python(device)
        yield from all_reduce(device)
        yield empty_step(device)
        yield idle(device)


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


def all_reduce(device):
    def measure(nbytes, repeats, into_a_buffer):
        """What mpi_all_reduce.py does."""
        x = np.full(nbytes // 4, 0, np.float32)
        call = partial(pdev.all_reduce, x, out=x.copy() if into_a_buffer else None)
        timed(call, 3)()
        pdev.barrier()
        return pdev.all_reduce(timed(call, repeats)(), "max")

    def ours(*case):
        return device.collect(measure, *case)[0]

    def theirs(*case):
        return mpi_all_reduce(2, *case)[0]

    case = 16 * MIB, 15
    forms = {"`out=`": partial(ours, *case, True), "new array": partial(ours, *case, False)}
    times = race(forms | {"mpi4py": partial(theirs, *case)}, 11)
    for form in forms:
        # At most 1.3 times mpi4py's time.
        yield versus(f"All-reduce, 16 MiB, {form}", times, "mpi4py", (">=", 0.77), form)
    case = 4, 200
    times = race({"ours": partial(ours, *case, True), "mpi4py": partial(theirs, *case)}, 3)
    small, raw = map(statistics.median, times.values())
    yield figure("All-reduce, 4 B", small, seconds)._replace(peer=f"mpi4py: {seconds(raw)}")


def empty_step(device):
    times = race({"ours": timed(partial(device.execute, lambda: None), 200)})["ours"]
    return figure("Empty step", statistics.median(times), seconds, ("<", 1e-3))


def idle(device, pause=3):
    before = device.collect(time.process_time)
    time.sleep(pause)
    used = np.subtract(device.collect(time.process_time), before).max()
    return figure("Share of a core, busiest idle rank", used / pause, "{:.2%}".format, ("<", 0.02))
