"""Small work takes as long as its Python does. A feature that adds calls here slows every program.

If a count has to rise, first see what `scripts/bench/run release` says.
"""

import itertools
import sys
import threading

import numpy as np
import pytest

import parallel_device as pdev

pytestmark = pytest.mark.usefixtures("no_collector")

DEVICES = 2
SMALL = np.ones(4, np.float32)


def calls_of(run):
    """The Python calls in `run(device)`, on the host and all devices, once the caches are warm."""

    def count(frame, event, argument):
        if event == "call":
            next(calls)

    calls = itertools.count()
    threading.setprofile(count)
    try:
        device = pdev.ParallelDevice(DEVICES)
    finally:
        threading.setprofile(None)
    with device:
        run(device)
        before = next(calls)
        sys.setprofile(count)
        try:
            run(device)
        finally:
            sys.setprofile(None)
        return next(calls) - before - 1


def test_an_empty_step():
    def run(device):
        for _ in range(200):
            device.execute(lambda: None)

    assert 40 < calls_of(run) / 200 <= 60


@pytest.mark.parametrize(
    ("x", "most"),
    [(SMALL, 24), (1.0, 24), (np.float32(1), 26), ([SMALL] * 50, 47)],
    ids=["array", "float", "NumPy scalar", "tree of 50"],
)
def test_a_small_all_reduce_on_each_device(x, most):
    def step():
        for _ in range(500):
            pdev.all_reduce(x)

    assert 10 < calls_of(lambda device: device.execute(step)) / (500 * DEVICES) <= most
