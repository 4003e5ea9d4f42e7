"""Train a small network on scikit-learn's 8x8 digits, with each batch split over the devices.

parallel-device run scripts/examples/train_digits.py --devices 4

With `-- --checkpoint FOLDER` it saves after each epoch. Kill it and run it again, on any number of
devices, and it goes on from there.
"""

import argparse
import contextlib

import numpy as np
from sklearn.datasets import load_digits

import parallel_device as pdev

EPOCHS = 20
BATCH = 50  # need not divide by the number of devices, and the last batch is shorter
HELD_OUT = 360
RATE = 0.5


def forward(weights, images):
    hidden = np.tanh(images @ weights["w1"] + weights["b1"])
    return hidden, hidden @ weights["w2"] + weights["b2"]


def train_step(weights, images, labels):
    """Runs on every device, with that device's share of the batch."""
    hidden, logits = forward(weights, images)
    exps = np.exp(logits - logits.max(axis=1, keepdims=True))
    d_logits = exps / exps.sum(axis=1, keepdims=True) - np.eye(10)[labels]
    d_hidden = d_logits @ weights["w2"].T * (1 - hidden**2)
    gradients = {
        "w1": images.T @ d_hidden,
        "b1": d_hidden.sum(axis=0),
        "w2": hidden.T @ d_logits,
        "b2": d_logits.sum(axis=0),
    }
    # Sums are divided by the whole batch's size, so uneven and empty shares count correctly.
    gradients, count = pdev.all_reduce((gradients, len(labels)))
    return {name: weights[name] - RATE * gradients[name] / count for name in weights}


def accuracy(weights, images, labels):
    right = forward(weights, images)[1].argmax(axis=1) == labels
    return pdev.all_reduce(right.sum()) / pdev.all_reduce(len(labels))


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", metavar="FOLDER", help="save here, and resume from here")
    checkpoint = parser.parse_args().checkpoint

    images, labels = load_digits(return_X_y=True)
    images = images / 16
    rng = np.random.default_rng(0)
    test, train = np.split(rng.permutation(len(images)), [HELD_OUT])
    held_out = device.split((images[test], labels[test]))
    weights = device.replicate(
        {
            "w1": rng.normal(0, 1 / 8, (64, 64)),
            "b1": np.zeros(64),
            "w2": rng.normal(0, 1 / 8, (64, 10)),
            "b2": np.zeros(10),
        }
    )

    print(f"Training on {len(train)} images with {len(device)} device(s)")
    done = 0
    if checkpoint is not None:
        with contextlib.suppress(FileNotFoundError):  # nothing has been saved yet
            state = device.load(checkpoint)
            weights, done, rng.bit_generator.state = state["weights"], state["epoch"], state["rng"]
            print(f"Resuming after epoch {done}")
    for epoch in range(done + 1, EPOCHS + 1):
        for batch in np.split(rng.permutation(train), range(BATCH, len(train), BATCH)):
            shares = device.split((images[batch], labels[batch]))
            weights = device.execute(train_step, weights, *shares)
        if checkpoint is not None:
            # The generator orders the batches, so it is part of the state.
            state = {"weights": weights, "epoch": epoch, "rng": rng.bit_generator.state}
            device.save(checkpoint, state, layout=pdev.Replicated())
        score = device.collect(accuracy, weights, *held_out)[0]
        print(f"epoch {epoch:2}/{EPOCHS}  held-out accuracy {score:.1%}", flush=True)
    return device.unpack(weights)[0]
