"""Train a deep network as a pipeline, in which each device is a stage that holds some layers.

parallel-device run scripts/examples/pipeline.py --devices 3 -- --rows 4096 --width 256

The batch is cut into microbatches, so that the stages work at the same time. All go forward
before any comes back, as in GPipe. Two neighbours thus never send to each other at once, and no
send needs a buffer.
"""

import argparse

import numpy as np

import parallel_device as pdev

RATE = 0.1


def train_step(layers, x, y, microbatches):
    """Only the first stage reads x, and only the last reads y. One without layers just relays."""
    stage, last = pdev.rank(), pdev.size() - 1
    tapes = []  # for each microbatch, this stage's input and the output of each of its layers
    for rows in np.array_split(x, microbatches):
        tape = [rows if stage == 0 else pdev.recv(stage - 1, tag="forward")]
        for weights in layers:
            tape.append(np.tanh(tape[-1] @ weights))
        if stage < last:
            pdev.send(tape[-1], stage + 1, tag="forward")
        tapes.append(tape)

    gradients, loss = np.zeros_like(layers), 0.0
    for tape, targets in zip(tapes, np.array_split(y, microbatches), strict=True):
        if stage == last:
            delta = tape[-1] - targets
            loss += (delta**2).sum() / 2
        else:
            delta = pdev.recv(stage + 1, tag="backward")
        for i in reversed(range(len(layers))):
            delta = delta * (1 - tape[i + 1] ** 2)
            gradients[i] += tape[i].T @ delta
            delta = delta @ layers[i].T
        if stage > 0:
            pdev.send(delta, stage - 1, tag="backward")
    return layers - RATE * gradients / len(x), loss / len(x)


def make_problem(rows, width, layers):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, width))
    return x, np.sin(x) / 2, rng.normal(0, width**-0.5, (layers, width, width))


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--width", type=int, default=8)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("every size must be at least 1")

    x, y, layers = make_problem(options.rows, options.width, options.layers)
    x, y = device.replicate((x, y))
    layers = device.split(layers)
    for step in range(1, options.steps + 1):
        layers, loss = device.execute(train_step, layers, x, y, options.microbatches)
        if step in (1, options.steps):
            print(f"step {step:3}  loss {device.unpack(loss)[-1]:.4f}")
    return device.concatenate(layers)
