"""How many times as fast as one core, with a device on each of 2, 4, 8 and more cores."""

import statistics
from functools import partial

import mpi_calls
import numpy as np
from bench_mpi import squares
from harness import print_table, race, ratios, seconds, timed
from network import gradients
from threadpoolctl import threadpool_limits

import parallel_device as pdev
from parallel_device.mpi import MpiDevice
from parallel_device.rules.cores import available_cores

# Each of these returns the work for one core, and the same work for `device`.


def training(device, batch=16_384):
    def step(images, labels):
        return pdev.all_reduce(gradients(weights, images, labels))

    rng = np.random.default_rng(0)
    data = rng.standard_normal((batch, 784)), rng.integers(10, size=batch)
    weights = [rng.standard_normal(shape) / 30 for shape in [(784, 256), (256, 10)]]
    return partial(gradients, weights, *data), partial(device.execute, step, *device.split(data))


def expression(device):
    def formula(a, b, c, d):
        return 2 * a + 3 * b * c - d * d / (1 + a * a)

    inputs = np.random.default_rng(0).random((4, 20_000_000))
    return partial(formula, *inputs), partial(device.map, formula, *inputs)


def solver(device, side=1500, iterations=20):
    example = mpi_calls.solver()
    solve, laplacian = example["solve"], example["laplacian"]
    sources = example["make_sources"](side, side)
    alone = partial(laplacian, neighbours=lambda band: (0, 0))
    return (
        partial(solve, alone, sources, iterations, dot=np.vdot),
        partial(device.execute, solve, laplacian, device.split(sources), iterations),
    )


def pure_python(device):
    def step(share):
        return pdev.all_reduce(share(pdev.rank(), pdev.size()))

    return partial(squares, 0, 1), partial(device.collect, step, squares)


JOBS = [
    ("Training step, 16,384 rows", pdev.ParallelDevice, training),
    ("`map` of an expression, 20 million float64", pdev.ParallelDevice, expression),
    ("Conjugate gradients, 2.25 million unknowns", pdev.ParallelDevice, solver),
    ("The same on MPI", MpiDevice, solver),
    ("Pure-Python loop on MPI", MpiDevice, pure_python),
]


def report(options):
    counts = [1 << power for power in range(1, available_cores().bit_length())]
    header = "Job", "One core", *(f"{count} devices" for count in counts)
    print_table((row(*job, counts) for job in JOBS), header)


def row(what, kind, job, counts):
    alone, gains = [], []
    for count in counts:
        with kind(count) as device, threadpool_limits(1):
            serial, parallel = job(device)
            times = race({"one core": timed(serial), "ours": timed(parallel)}, 5)
        alone += times["one core"]
        gains.append(f"{statistics.median(ratios(times, 'one core')):.1f}")
    return what, seconds(statistics.median(alone)), *gains
