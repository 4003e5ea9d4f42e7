"""Train a network on scikit-learn's digits, on one device and then on all, and compare the times.

`scripts/demo` installs what it needs and runs it.
"""

import itertools
import time
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_digits

import parallel_device as pdev

WIDTHS = 64, 256, 256, 10
EPOCHS = 40
HELD_OUT = 360
BLOCK = 1024  # rows at a time, so that one device works in the cache just as several do
RATE = 0.01
PAGE = "demo.html"


def load():
    """The images and labels to train on, each also moved half a pixel every way, and the rest."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    test, train = np.split(np.random.default_rng(0).permutation(len(images)), [HELD_OUT])
    padded = np.pad(images[train].reshape(-1, 8, 8), [(0, 0), (1, 1), (1, 1)])
    by_a_pixel = sliding_window_view(padded, (8, 8), axis=(1, 2)).reshape(-1, 9, 64)
    by_half = (by_a_pixel + images[train, None]) / 2
    return (by_half.reshape(-1, 64), labels[train].repeat(9)), (images[test], labels[test])


def first_weights():
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(WIDTHS)
    return [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]


def forward(weights, images):
    """Each layer's input, and the last one's output."""
    inputs = [images]
    for layer in weights[:-1]:
        inputs.append(np.maximum(inputs[-1] @ layer, 0))
    return inputs, inputs[-1] @ weights[-1]


def gradients(weights, images, labels):
    """Those of the cross-entropy, summed over the rows."""
    totals = [np.zeros_like(layer) for layer in weights]
    for start in range(0, len(labels), BLOCK):
        rows = slice(start, start + BLOCK)
        inputs, logits = forward(weights, images[rows])
        exps = np.exp(logits - logits.max(axis=1, keepdims=True))
        error = exps / exps.sum(axis=1, keepdims=True)
        error[np.arange(len(error)), labels[rows]] -= 1
        for layer in reversed(range(len(weights))):
            totals[layer] += inputs[layer].T @ error
            if layer > 0:
                error = error @ weights[layer].T * (inputs[layer] > 0)
    return totals


def fit(images, labels):
    """Adam on the whole data. It runs on every device, with that device's share of the rows."""
    weights = first_weights()
    means, squares = ([np.zeros_like(layer) for layer in weights] for _ in range(2))
    for epoch in range(1, EPOCHS + 1):
        with pdev.span("gradients"):
            mine = gradients(weights, images, labels)
        totals = pdev.all_reduce(mine)
        with pdev.span("update"):
            rate = RATE * (1 - 0.99**epoch) ** 0.5 / (1 - 0.8**epoch)
            for layer, mean, square, total in zip(weights, means, squares, totals, strict=True):
                mean += 0.2 * (total - mean)
                square += 0.01 * (total**2 - square)
                layer -= rate * mean / (np.sqrt(square) + 1e-3)
    return weights


def train(device, training):
    return device.unpack(device.execute(fit, *device.split(training)))[0]


def accuracy(weights, images, labels):
    return np.mean(forward(weights, images)[1].argmax(axis=1) == labels)


def report(device, training, held_out):
    """Train, print a line about it, and return the seconds."""
    start = time.perf_counter()
    weights = train(device, training)
    seconds = time.perf_counter() - start
    name = "1 device" if len(device) == 1 else f"{len(device)} devices"
    score = accuracy(weights, *held_out)
    print(f"  {name:<11} {seconds:5.2f} s   held-out accuracy {score:.1%}", flush=True)
    return seconds


def main(device):
    training, held_out = load()
    print(f"Training a network for {EPOCHS} epochs on {len(training[0]):,} digits", flush=True)
    if len(device) == 1:
        with device.trace(PAGE):
            report(device, training, held_out)
        print("One device has nothing to be compared with. --devices 2 gives two, even on one core")
    else:
        with pdev.ParallelDevice(1) as one:
            alone = report(one, training, held_out)
        with device.trace(PAGE):
            together = report(device, training, held_out)
        print(f"{len(device)} devices are {alone / together:.2f} times as fast as one")
    print(f"To see what each device did, open {Path(PAGE).resolve().as_uri()}")
