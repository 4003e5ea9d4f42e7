"""`map_tasks` against pools of threads and of processes."""

import hashlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import joblib
import numpy as np
from bench_map import AHEAD, fastest
from harness import race, timed, versus

import parallel_device as pdev
from parallel_device.mpi import MpiDevice


def digest(size):
    """Work without the GIL."""
    return hashlib.pbkdf2_hmac("sha256", b"key", b"salt", size)


def squares(size):
    """Work in pure Python."""
    return sum(number * number for number in range(size))


def size_for(fn, seconds):
    """The argument with which `fn` takes so long."""
    return round(10_000 * seconds / min(timed(lambda: fn(10_000))() for _ in range(20)))


def rows():
    yield from threads()
    yield from processes()


def threads():
    millisecond = size_for(digest, 1e-3)
    lengths = np.random.default_rng(0).lognormal(-1.5, 2, 500)
    sweeps = {
        "500 tasks of 1 ms": [millisecond] * 500,
        f"500 tasks of up to {lengths.max():.0f} ms, half under {np.median(lengths):.1f} ms": [
            1 + int(length * millisecond) for length in lengths
        ],
    }
    with pdev.ParallelDevice(2) as device, ThreadPoolExecutor(2) as pool:
        for what, tasks in sweeps.items():

            def with_joblib(batch, tasks=tasks):
                run = joblib.Parallel(2, backend="threading", batch_size=batch, pre_dispatch="all")
                return lambda: run(map(joblib.delayed(digest), tasks))

            calls = {
                "ours": lambda tasks=tasks: device.map_tasks(digest, tasks),
                "ThreadPoolExecutor": lambda tasks=tasks: list(pool.map(digest, tasks)),
                "joblib": fastest(with_joblib, [1, 4, 16]),
            }
            yield from contest(what, calls, AHEAD)


def processes():
    tasks = [size_for(squares, 10e-3)] * 100
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, context) as pool, MpiDevice(2) as device:
        calls = {
            "ours": lambda: device.map_tasks(squares, tasks),
            "a process pool": lambda: list(pool.map(squares, tasks)),
        }
        yield from contest("100 tasks of 10 ms in Python, on MPI", calls, (">=", 1 / 1.2))


def contest(what, calls, target):
    ours, *others = (call() for call in calls.values())
    assert all(other == ours for other in others)
    times = race({name: timed(call) for name, call in calls.items()}, 15)
    for peer in list(calls)[1:]:
        yield versus(what, times, peer, target)
