"""What is measured: each device's input, and NumPy's answer."""

import itertools
import zlib
from typing import NamedTuple

import numpy as np
from network import gradients

MEASURES = {
    "dispatch": "One dispatch",
    "all_reduce": "All-reduce",
    "all_gather": "All-gather",
    "all_to_all": "All-to-all",
    "tree": "Tree of 50 gradients",
    "training": "Training step",
}
SIZED = "all_reduce", "all_gather", "all_to_all"
SIZES = {"4B": 4, "64KiB": 1 << 16, "1MiB": 1 << 20, "16MiB": 16 << 20, "64MiB": 64 << 20}
LEAVES = [64, 256] * 25
CUTS = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(LEAVES, initial=0))]
BATCH = 4096
RATE = 0.01 / BATCH


class Case(NamedTuple):
    measure: str
    devices: int
    nbytes: int = 4  # of the result on one device

    @property
    def length(self):
        """The result's elements. Where it is made of a piece from each device, they are equal."""
        if self.measure in ("all_gather", "all_to_all"):
            return max(1, self.nbytes // 4 // self.devices) * self.devices
        return self.nbytes // 4

    def __str__(self):
        size = f", {binary_size(4 * self.length)}" if self.measure in SIZED else ""
        return MEASURES[self.measure] + size

    def input(self, rank):
        """An array, a list of 50, or the images and labels of this device."""
        rng = np.random.default_rng([1, rank])

        def numbers(length):  # small integers, so that sums are exact in any order
            return np.resize(rng.integers(1, 100, 10007).astype(np.float32), length).copy()

        match self.measure:
            case "tree":
                return [numbers(length) for length in LEAVES]
            case "training":
                rows = BATCH // self.devices
                return rng.standard_normal((rows, 784), np.float32), rng.integers(10, size=rows)
            case "all_gather":
                return numbers(self.length // self.devices)
            case "all_to_all":
                return numbers(self.length).reshape(self.devices, -1)
        return numbers(self.length)

    def inputs(self):
        return [self.input(rank) for rank in range(self.devices)]

    def answers(self):
        """The summary of the right result, for each device."""
        inputs = self.inputs()
        match self.measure:
            case "dispatch":
                return [summary(-x) for x in inputs]
            case "all_to_all":
                return [summary([x[rank] for x in inputs]) for rank in range(self.devices)]
            case "all_reduce":
                result = sum(inputs)
            case "all_gather":
                result = np.concatenate(inputs)
            case "tree":
                result = [sum(leaves) for leaves in zip(*inputs, strict=True)]
            case "training":
                start, batch = weights(), map(np.concatenate, zip(*inputs, strict=True))
                result = update(start, gradients(start, *batch))
        return [summary(result)] * self.devices

    def agrees(self, result, answer):
        if self.measure == "training":  # to a hundredth of the distance that the weights moved
            moved = np.linalg.norm(answer - summary(weights()))
            return result.dtype == answer.dtype and np.linalg.norm(result - answer) < moved / 100
        return np.array_equal(result, answer)


def summary(result):
    """An array or a list of arrays as one flat array, or as a checksum if that is large."""
    leaves = result if isinstance(result, list | tuple) else [result]
    flat = [np.asarray(leaf).ravel() for leaf in leaves]
    flat = np.concatenate(flat) if len(flat) > 1 else flat[0]
    return flat if flat.nbytes < 1 << 20 else zlib.crc32(flat)


def weights():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) / 30 for shape in [(784, 256), (256, 10)]]


def update(start, total):
    return [w - RATE * g for w, g in zip(start, total, strict=True)]


def binary_size(nbytes):
    scale, unit = next(p for p in [(1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")] if nbytes >= p[0])
    return f"{nbytes / scale:.3g} {unit}"
