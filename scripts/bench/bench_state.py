"""Saving, loading on another mesh, and committing variables."""

import os
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import figure, peak_allocation, race, timed, versus

import parallel_device as pdev


def rows(nbytes=10**9):
    with tempfile.TemporaryDirectory() as folder:
        yield from checkpoints(Path(folder), nbytes)
    yield commit(nbytes // 4)


def checkpoints(folder, nbytes):
    rng = np.random.default_rng(0)
    arrays = {f"layer{i}": rng.random((nbytes // 64_000, 1000)) for i in range(8)}
    ours, theirs = folder / "ours", folder / "theirs.npz"

    def savez():
        with theirs.open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())

    def afresh(save):
        """Neither side is timed while it deletes an earlier copy."""

        def contender():
            shutil.rmtree(folder)
            folder.mkdir()
            return timed(save)()

        return contender

    peer = "`np.savez` and fsync"
    with pdev.ParallelDevice(2) as device, pdev.ParallelDevice(3) as other:
        copies = {name: array.copy() for name, array in arrays.items()}
        states = {
            "split": (device.split(arrays), pdev.Split(0)),
            "replicas in one memory": (device.replicate(arrays), pdev.Replicated()),
            "replicas in separate memory": (device.pack([arrays, copies]), pdev.Replicated()),
        }
        saves = {
            name: partial(device.save, ours, state, layout=layout)
            for name, (state, layout) in states.items()
        }
        times = race({name: afresh(save) for name, save in (saves | {peer: savez}).items()}, 3)
        for name, save in saves.items():
            what = f"{nbytes / 1e9:g} GB, {name}"
            yield versus(f"Save {what}", times, peer, (">=", 1 / 1.2), name)
            extra = peak_allocation(save) / nbytes
            yield figure(f"Allocated by a save of {what}", extra, "{:.1%}".format, ("<", 0.1))
            peak = peak_allocation(partial(other.load, ours)) / nbytes
            yield figure(f"Peak of loading {what}, from 2 devices on 3", peak, _times, ("<", 1.5))


def commit(nbytes):
    """`assign` copies what it is given, so time the commit alone."""

    def contender(size):
        variable, value = device.variable(np.zeros(1)), np.zeros(size // 8)

        def measure():
            kept = variable.value  # or the commit would free the old value, and be timed for it
            last = max(device.collect(assign, variable, value))
            elapsed = time.perf_counter() - last
            del kept
            return elapsed

        return measure

    def assign(variable, value):
        variable.assign(value)
        scratch.sum()  # so that both sizes leave the caches equally cold
        pdev.barrier()
        return time.perf_counter()

    scratch = np.ones(nbytes // 32)
    with pdev.ParallelDevice(2) as device:
        times = race({"large": contender(nbytes), "small": contender(8)})
    ratio = statistics.median(times["large"]) / statistics.median(times["small"])
    what = f"From the end of a step to its commit, {nbytes / 1e6:g} MB over 8 B"
    return figure(what, ratio, _times, ("<", 2))


def _times(ratio):
    return f"{ratio:.2f} times"
