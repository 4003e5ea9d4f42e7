"""Train a two-layer network on a mesh that splits both the batch and the hidden units.

parallel-device run scripts/examples/tensor_parallel.py --devices dp=2,tp=2

The axis "dp" splits the batch, and all other axes split the hidden units. So a plain count of
devices is purely tensor-parallel.
"""

import argparse

import numpy as np

import parallel_device as pdev

RATE = 0.05


def shard(device, x, axes, axis=0):
    return device.split(x, axis, over=axes) if axes else device.replicate(x)


def total(x, axes):
    return pdev.all_reduce(x, over=axes) if axes else x


def train_step(w1, w2, x, y, dp, tp):
    """This device has some rows of x and y, some columns of w1, and the matching rows of w2."""
    hidden = np.tanh(x @ w1)
    # Each device's hidden units give one term of the output.
    error = total(hidden @ w2, tp) - y
    d_w1 = x.T @ (error @ w2.T * (1 - hidden**2))
    d_w2 = hidden.T @ error
    # Devices that hold the same weights saw different rows.
    d_w1, d_w2, loss, rows = total((d_w1, d_w2, (error**2).sum() / 2, len(x)), dp)
    return w1 - RATE * d_w1 / rows, w2 - RATE * d_w2 / rows, loss / rows


def whole_weights(w1, w2, tp):
    if not tp:
        return w1, w2
    return pdev.all_gather(w1, axis=1, over=tp), pdev.all_gather(w2, over=tp)


def make_problem(rows, features, hidden):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, features))
    w1 = rng.normal(0, features**-0.5, (features, hidden))
    w2 = rng.normal(0, hidden**-0.5, (hidden, 1))
    return x, np.sin(x[:, :1]), w1, w2


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--features", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=22)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("every size must be at least 1")

    # Either may be empty, and then that kind of splitting is left out.
    dp = tuple(axis for axis in device.mesh if axis == "dp")
    tp = tuple(axis for axis in device.mesh if axis != "dp")
    x, y, w1, w2 = make_problem(options.rows, options.features, options.hidden)
    x, y = shard(device, (x, y), dp)
    w1, w2 = shard(device, w1, tp, axis=1), shard(device, w2, tp)
    for step in range(1, options.steps + 1):
        w1, w2, loss = device.execute(train_step, w1, w2, x, y, dp, tp)
        if step in (1, options.steps):
            print(f"step {step:3}  loss {device.unpack(loss)[0]:.4f}")
    return device.collect(whole_weights, w1, w2, tp)[0]
