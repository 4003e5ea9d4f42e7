"""The transformer block has one device's gradients and weights, however the mesh cuts it."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev

SIZES = {"batch": 3, "tokens": 4, "width": 3, "heads": 3}
MESHES = [
    1,
    {"dp": 2},
    {"tp": 2},
    {"dp": 2, "tp": 2},
    {"tp": 3, "dp": 2},
    {"dp": 4, "tp": 4},  # some devices have no sequences, no heads or no optimiser state
    {"a": 2, "dp": 2, "b": 2},
]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(Path(__file__).parents[2] / "scripts" / "examples" / "transformer.py")


def serial_loss(w, x, y):
    """The block in plain NumPy, a head at a time. It also takes complex weights."""

    def normalize(x, gain):
        return gain * x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)

    normal = normalize(x, w["gain1"])
    for query, key, value, out in zip(w["query"], w["key"], w["value"], w["out"], strict=True):
        exps = np.tril(np.exp(normal @ query @ (normal @ key).mT / np.sqrt(key.shape[1])))
        x = x + exps / exps.sum(axis=-1, keepdims=True) @ normal @ value @ out
    x = x + np.tanh(normalize(x, w["gain2"]) @ w["up"]) @ w["down"]
    return ((x - y) ** 2).mean()


def serial_gradients(weights, x, y):
    """Complex-step derivatives, which are exact and share nothing with autograd."""
    gradients = {}
    for name, w in weights.items():
        nudges = 1e-30j * np.eye(w.size).reshape(-1, *w.shape)
        slopes = [serial_loss(weights | {name: w + nudge}, x, y).imag * 1e30 for nudge in nudges]
        gradients[name] = np.reshape(slopes, w.shape)
    return gradients


@pytest.fixture(scope="module")
def serial(example):
    """The first gradients, and the weights after three steps of Adam."""
    weights, x, y = example["make_problem"](**SIZES)
    (b1, b2), history = example["DECAYS"], []
    for _ in range(3):
        history.insert(0, serial_gradients(weights, x, y))
        ages = np.arange(len(history))
        for name in weights:
            past = np.array([gradients[name] for gradients in history])
            mean = np.average(past, axis=0, weights=b1**ages)
            square = np.average(past**2, axis=0, weights=b2**ages)
            weights[name] = weights[name] - example["RATE"] * mean / (np.sqrt(square) + 1e-8)
    return history[-1], weights


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=1e-10, strict=True)


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_gradients_equal_the_serial_ones(example, serial, mesh):
    def step(weights, x, y, dp, tp):
        groups = example["group"](dp), example["group"](tp)
        loss, rows = example["loss_and_gradients"](weights, x, y, *groups)
        return loss, example["whole"](pdev.all_gather(rows, over=groups[0]), tp)

    problem = example["make_problem"](**SIZES)
    with pdev.ParallelDevice(mesh, placement="explicit") as device:
        for loss, gradients in device.collect(step, *example["place"](device, *problem)):
            assert loss == pytest.approx(serial_loss(*problem), rel=1e-12)
            assert_close(gradients, serial[0])


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_sharded_adam_reaches_the_serial_weights(example, serial, mesh, monkeypatch):
    flags = [f"--{name}={size}" for name, size in SIZES.items()]
    monkeypatch.setattr(sys, "argv", ["transformer.py", "--steps=3", *flags])
    with pdev.ParallelDevice(mesh, placement="explicit") as device:
        assert_close(example["main"](device), serial[1])
