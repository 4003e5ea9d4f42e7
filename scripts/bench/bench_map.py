"""`map`, k-means, memory maps, HDF5 and tracing."""

import itertools
import operator
import runpy
import statistics
import tempfile
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import h5py
import joblib
import numexpr
import numpy as np
from harness import figure, peak_allocation, race, size, timed, versus

import parallel_device as pdev

EXAMPLES = Path(__file__).parent.parent / "examples"
AHEAD = (">", 1)


def rows():
    # The open device also holds BLAS to one thread, which is the peers' best setting too.
    with pdev.ParallelDevice(2) as device, tempfile.TemporaryDirectory() as folder:
        yield from expression(device)
        yield from kmeans(device, Path(folder))
        yield from memory_maps(device, Path(folder))
        yield from hdf5(device, Path(folder))
        yield from tracing(device, Path(folder))


def fastest(make, settings):
    """The function that `make` gives for whichever setting is fastest."""
    times = race({setting: timed(make(setting)) for setting in settings}, 3)
    return make(min(settings, key=lambda setting: statistics.median(times[setting])))


def pieces(length, rows):
    return [slice(start, start + rows) for start in range(0, length, rows)]


def formula(a, b, c, d):
    return 2 * a + 3 * b * c - d * d / (1 + a * a)


def expression(device):
    inputs = np.random.default_rng(0).random((4, 10_000_000))
    chunk_sizes = [1 << 16, 1 << 17, 1 << 19, 1 << 21]
    numexpr.set_num_threads(2)

    def with_dask(rows):
        arrays = [da.from_array(x, rows, name=False) for x in inputs]
        return lambda: da.map_blocks(formula, *arrays, dtype=float).compute(num_workers=2)

    def with_joblib(rows):
        def run():
            out = np.empty(inputs.shape[1])
            fill = joblib.delayed(lambda part: np.copyto(out[part], formula(*inputs[:, part])))
            pool(map(fill, pieces(len(out), rows)))
            return out

        return run

    with joblib.Parallel(2, backend="threading") as pool:
        text, names = "2*a + 3*b*c - d*d/(1 + a*a)", dict(zip("abcd", inputs, strict=True))
        calls = {
            "ours": lambda: device.map(formula, *inputs),
            "NumPy": lambda: formula(*inputs),
            "numexpr": lambda: numexpr.evaluate(text, names),
            "dask": fastest(with_dask, chunk_sizes),
            "joblib": fastest(with_joblib, chunk_sizes),
        }
        for call in calls.values():
            np.testing.assert_allclose(call(), formula(*inputs), atol=1e-14)
        times = race({name: timed(call, 2) for name, call in calls.items()}, 15)
    for peer in list(calls)[1:]:
        target = (">=", 2.2) if peer == "NumPy" else AHEAD
        yield versus("`map` of an expression, 10 million float64", times, peer, target)


def kmeans(device, folder):
    example = runpy.run_path(str(EXAMPLES / "kmeans.py"))
    np.save(folder / "points.npy", np.random.default_rng(0).random((1_000_000, 32)))
    points = np.load(folder / "points.npy", mmap_mode="r").view(np.ndarray)
    centres = points[:16].copy()
    totals = example["totals_for"](centres)
    rows = example["chunk_rows"](centres)

    def means(results):
        sums, counts, _ = map(sum, zip(*results, strict=True))
        return centres.mean(axis=0) + sums / counts[:, None]

    def chunked(block):
        return [totals(block[part]) for part in pieces(len(block), rows)]

    # The peers run the same chunks, in tasks of however many suit them best.
    def with_joblib(batch):
        tasks = [joblib.delayed(chunked)(points[p]) for p in pieces(len(points), batch * rows)]
        return lambda: means(itertools.chain(*pool(tasks)))

    def with_dask(batch):
        blocks = da.from_array(points, (batch * rows, -1), name=False).to_delayed().ravel()
        tasks = [dask.delayed(chunked)(block) for block in blocks]
        return lambda: means(itertools.chain(*dask.compute(*tasks, num_workers=2)))

    with joblib.Parallel(2, backend="threading") as pool:
        calls = {
            "ours": lambda: example["iterate"](device, points, centres)[0],
            "one core": lambda: means(chunked(points)),
            "joblib": fastest(with_joblib, [1, 8, 32]),
            "dask": fastest(with_dask, [1, 8, 32]),
        }
        for call in calls.values():
            np.testing.assert_allclose(call(), calls["one core"]())
        times = race({name: timed(call, 2) for name, call in calls.items()}, 15)
    for peer in list(calls)[1:]:
        target = (">=", 1.7) if peer == "one core" else AHEAD
        yield versus("k-means pass, 256 MB file, 16 clusters", times, peer, target)


def memory_maps(device, folder, rows=500_000_000):
    source, target = (
        np.lib.format.open_memmap(folder / name, "w+", np.float64, (rows,)) for name in "ab"
    )
    source[:] = 2

    def run(count, apply=device.map):
        apply(np.sqrt, source[:count], out=target[:count])
        target.flush()  # or only the longer run would outgrow the page cache's patience

    def growth(apply):
        times = race({count: timed(partial(run, count, apply)) for count in (rows, rows // 10)}, 5)
        return statistics.median(np.divide(times[rows], times[rows // 10]))

    peak = peak_allocation(partial(run, rows))
    yield figure("Allocated by `map` between two 4 GB memory maps", peak, size, ("<", 64e6))
    show = "{:.1f} times".format
    row = figure("Its time for ten times the rows", growth(device.map), show, ("<", 13))
    yield row._replace(peer=f"NumPy: {show(growth(operator.call))}")


def hdf5(device, folder, shape=(250_000, 1000)):
    with h5py.File(folder / "data.h5", "w") as file:
        source, target = (file.create_dataset(name, shape, np.float64) for name in "ab")
        for part in pieces(len(source), 10_000):
            source[part] = np.full((10_000, shape[1]), 4.0)

        def with_dask(rows):
            roots = np.sqrt(da.from_array(source, (rows, -1), name=False))
            # h5py has a lock of its own, so dask needs none.
            return lambda: da.store(roots, target, lock=False, num_workers=2)

        calls = {
            "ours": lambda: device.map(np.sqrt, source, out=target),
            "dask": fastest(with_dask, [250, 1000, 4000]),
        }
        for call in calls.values():
            target[-1] = 0
            call()
            assert (target[-1] == 2).all()
        what = "`map` from one 2 GB HDF5 dataset to another"
        yield versus(what, race({n: timed(call) for n, call in calls.items()}, 5), "dask", AHEAD)
        yield figure("Allocated by it", peak_allocation(calls["ours"]), size, ("<", 64e6))


def tracing(device, folder):
    def collectives():
        for _ in range(2000):
            pdev.barrier()

    def traced():
        with device.trace(folder / "trace.json"):
            return timed(partial(device.execute, collectives))() / 2000

    def untraced():
        return timed(partial(device.execute, collectives))() / 2000

    times = race({"ours": untraced, "traced": traced})
    yield versus("A barrier with tracing off", times, "traced")

    def checks():
        """All that a barrier does for tracing when it is off: four looks at no observers."""
        step = pdev.runtime.step.this_thread.member.step
        tests = timed(
            lambda: step.observers or step.observers or step.observers or step.observers, 100_000
        )
        return tests()

    share = min(device.collect(checks)) / statistics.median(times["ours"])
    yield figure("The share of it spent finding tracing off", share, "{:.1%}".format, ("<", 0.01))
