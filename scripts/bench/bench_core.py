"""Training, all-reduce, failure latency and memory."""

import contextlib
import gc
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from harness import figure, peak_allocation, race, seconds, size, timed, versus
from network import gradients
from threadpoolctl import threadpool_limits

import parallel_device as pdev

MIB = 1 << 20


def rows():
    yield from training_step()
    yield from all_reduce()
    yield failure_latency()
    yield split_of_a_memory_map()
    yield memory_growth()


def training_step(batch=4096):
    rng = np.random.default_rng(0)
    images, labels = rng.standard_normal((batch, 784)), rng.integers(10, size=batch)
    weights = [rng.standard_normal(shape) / 30 for shape in [(784, 256), (256, 10)]]

    def update(total):
        return [w - 0.01 / batch * g for w, g in zip(weights, total, strict=True)]

    def serial():
        return update(gradients(weights, images, labels))

    def with_blas_threads(count):
        with threadpool_limits(count, "blas"):
            elapsed = timed(serial, 5)()
        time.sleep(0.2)  # idle BLAS threads spin for a while, which would slow the next contender
        return elapsed

    def step(images, labels):
        return update(pdev.all_reduce(gradients(weights, images, labels)))

    with pdev.ParallelDevice(2) as device:

        def ours():
            return device.execute(step, *device.split((images, labels)))

        np.testing.assert_allclose(ours()[0].components[1], serial()[0], atol=1e-12)
        contenders = {
            "ours": timed(ours, 5),
            "NumPy, one core": partial(with_blas_threads, 1),
            "NumPy, two BLAS threads": partial(with_blas_threads, 2),
        }
        times = race(contenders, 15)
    what = f"Training step, 784-256-10 network, {batch:,} rows"
    yield versus(what, times, "NumPy, one core", (">=", 1.7))
    yield versus(what, times, "NumPy, two BLAS threads")


def time_on_devices(call, repeats):
    """In device code, the slowest device's seconds for one `call()`."""
    for _ in range(3):
        call()
    pdev.barrier()
    return pdev.all_reduce(timed(call, repeats)(), "max")


def our_all_reduce(device, nbytes, repeats, form):
    def measure():
        x = np.full(nbytes // 4, 0, np.float32)
        out = {"shared": None, "`out=`": x.copy(), "`out=x`": x}[form]
        return time_on_devices(lambda: pdev.all_reduce(x, out=out), repeats)

    return device.collect(measure)[0]


def mpi_all_reduce(ranks, nbytes, repeats):
    """mpi4py's seconds into another buffer, and in place."""
    script = Path(__file__).with_name("mpi_all_reduce.py")
    command = ["mpiexec", "-n", ranks, "-bind-to", "core", sys.executable, script, nbytes, repeats]
    output = subprocess.check_output(list(map(str, command)), timeout=300)
    return tuple(map(float, output.split()))


def all_reduce():
    cases = [("4 B", 4, 2000), ("1 MiB", MIB, 200), ("16 MiB", 16 * MIB, 20)]
    targets = {("1 MiB", "shared"): 1.5, ("16 MiB", "shared"): 2.5, ("16 MiB", "`out=`"): 1.5}
    pairs = [("shared", "mpi4py"), ("shared", "mpi4py in place")]
    pairs += [("`out=`", "mpi4py"), ("`out=x`", "mpi4py in place")]
    with pdev.ParallelDevice(2) as device:
        for name, nbytes, repeats in cases:
            ours = {f: partial(our_all_reduce, device, nbytes, repeats, f) for f, _ in pairs}
            times = race(ours | {"both": partial(mpi_all_reduce, 2, nbytes, repeats)}, 15)
            times["mpi4py"], times["mpi4py in place"] = zip(*times["both"], strict=True)
            for form, peer in pairs:
                bound = targets.get((name, form))
                target = bound and (">=", bound)
                yield versus(f"All-reduce, {name}, {form}", times, peer, target, form)


def failure_latency():
    def fail_while_the_rest_wait():
        if pdev.rank() == 3:
            time.sleep(0.003)  # long enough for the other seven to be parked
            raise ValueError(time.perf_counter())
        pdev.barrier()

    delays = []
    with pdev.ParallelDevice(8) as device:
        for _ in range(300):
            try:
                device.execute(fail_while_the_rest_wait)
            except ValueError as error:
                delays.append(time.perf_counter() - error.args[0])
    what = "A raise on one of 8 waiting devices reaches the caller"
    return figure(what, statistics.median(delays), seconds, ("<=", 2e-3))


def split_of_a_memory_map():
    with tempfile.TemporaryDirectory() as folder, pdev.ParallelDevice(2) as device:
        rows = np.lib.format.open_memmap(Path(folder, "x.npy"), "w+", np.float64, (2_500_000, 100))
        peak = peak_allocation(lambda: device.split(rows))
    return figure("Allocated by `split` of a 2 GB memory map", peak, size, ("<", 1e6))


def memory_growth(steps=100_000):
    def step(x, fail):
        if fail and pdev.rank() == 1:
            raise ValueError("planned")
        return pdev.all_reduce(x)

    def run(count):
        for number in range(count):
            with contextlib.suppress(ValueError):
                device.execute(step, x, number % 10 == 0)
        return tracemalloc.get_traced_memory()[0]

    with pdev.ParallelDevice(2) as device:
        x = device.replicate(np.ones(1000))
        gc.disable()
        tracemalloc.start()
        try:
            before = run(2000)
            growth = run(steps) - before
        finally:
            tracemalloc.stop()
            gc.enable()
    what = f"Growth over {steps:,} steps, a tenth failing, collector off"
    return figure(what, growth, size, ("<", 1e5))
