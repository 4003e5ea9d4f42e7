"""Train a transformer block with data and tensor parallelism, and Adam's state sharded.

parallel-device run scripts/examples/transformer.py --devices dp=2,tp=2

The axis "dp" splits the batch and the optimiser's state. All other axes split the attention heads
and the hidden units. Needs the extra `autodiff`.
"""

import argparse

import autograd.numpy as anp
import numpy as np

import parallel_device as pdev
from parallel_device import autodiff

RATE = 0.01
DECAYS = 0.9, 0.99  # of Adam's mean and mean square
HEAD_WIDTH = 4
# The axis along which tensor parallelism cuts each matrix. The two gains stay whole.
CUTS = {"query": 0, "key": 0, "value": 0, "out": 0, "up": 1, "down": 0}


def group(axes):
    """Without axes, a device is a group by itself."""
    return axes or [pdev.rank()]


def normalize(x, gain):
    return gain * x / anp.sqrt(anp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def attend(weights, x):
    """Causal attention, summed over this device's heads."""
    q, k, v = (anp.einsum("btw,hwd->bhtd", x, weights[name]) for name in ("query", "key", "value"))
    future = np.triu(np.full((x.shape[1], x.shape[1]), -np.inf), 1)
    scores = anp.einsum("bhtd,bhsd->bhts", q, k) / HEAD_WIDTH**0.5 + future
    exps = anp.exp(scores - anp.max(scores, axis=-1, keepdims=True))
    mixed = anp.einsum("bhts,bhsd->bhtd", exps / anp.sum(exps, axis=-1, keepdims=True), v)
    return anp.einsum("bhtd,hdw->btw", mixed, weights["out"])


def loss_share(weights, x, y, count, tp):
    """This device's term of the mean squared error. The terms of all devices add up to it."""
    gain1, gain2 = autodiff.shared((weights["gain1"], weights["gain2"]), over=tp)
    x = x + pdev.all_reduce(attend(weights, normalize(x, gain1)), over=tp)
    hidden = anp.tanh(normalize(x, gain2) @ weights["up"])
    x = x + pdev.all_reduce(hidden @ weights["down"], over=tp)
    # Every device of `tp` has the same error, which must count once.
    return anp.sum((x - y) ** 2) / count / pdev.size(tp)


def loss_and_gradients(weights, x, y, dp, tp):
    """The whole batch's loss, and its gradients in the rows that this device optimises."""
    count = pdev.all_reduce(y.size, over=dp)
    share, gradients = autodiff.value_and_grad(loss_share)(weights, x, y, count, tp)
    return pdev.all_reduce(share), pdev.reduce_scatter(gradients, over=dp)


def train_step(weights, moments, x, y, step, dp, tp):
    """`weights` and `moments` are variables, so a step that fails changes neither."""
    dp, tp = group(dp), group(tp)
    loss, gradients = loss_and_gradients(weights.value, x, y, dp, tp)
    (means, squares), changes = moments.value, {}
    for name, gradient in gradients.items():
        means[name] = DECAYS[0] * means[name] + (1 - DECAYS[0]) * gradient
        squares[name] = DECAYS[1] * squares[name] + (1 - DECAYS[1]) * gradient**2
        mean, square = (
            means[name] / (1 - DECAYS[0] ** step),
            squares[name] / (1 - DECAYS[1] ** step),
        )
        changes[name] = -RATE * mean / (np.sqrt(square) + 1e-8)
    moments.assign((means, squares))
    weights.assign_add(pdev.all_gather(changes, over=dp))
    return loss


def whole(shards, tp):
    """Undo the cuts of tensor parallelism."""
    joined = {name: pdev.all_gather(shards[name], axis=CUTS[name], over=group(tp)) for name in CUTS}
    return shards | joined


def shard(device, tensors, axes, axis=0):
    return device.split(tensors, axis, over=axes) if axes else tensors


def place(device, weights, x, y):
    """Put the problem on the mesh, and tell which axes do which kind of splitting."""
    dp = tuple(axis for axis in device.mesh if axis == "dp")
    tp = tuple(axis for axis in device.mesh if axis != "dp")
    weights = device.replicate(weights)
    weights |= {name: shard(device, weights[name], tp, axis) for name, axis in CUTS.items()}
    return weights, *shard(device, device.replicate((x, y)), dp), dp, tp


def make_problem(batch, tokens, width, heads):
    """Weights, sequences, and the target: each token's running mean."""
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys(("query", "key", "value"), (heads, width, HEAD_WIDTH)) | {
        "out": (heads, HEAD_WIDTH, width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
    }
    weights = {name: rng.normal(0, 0.5 / width**0.5, shape) for name, shape in shapes.items()}
    x = rng.normal(size=(batch, tokens, width))
    y = x.cumsum(axis=1) / np.arange(1, tokens + 1)[:, None]
    return weights | {"gain1": np.ones(width), "gain2": np.ones(width)}, x, y


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=6)
    parser.add_argument("--width", type=int, default=8)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("every size must be at least 1")

    problem = make_problem(options.batch, options.tokens, options.width, options.heads)
    first, x, y, dp, tp = place(device, *problem)
    zeros = shard(device, {name: np.zeros_like(first[name]) for name in first}, dp)
    weights, moments = device.variable(first), device.variable((zeros, zeros))
    for step in range(1, options.steps + 1):
        loss = device.execute(train_step, weights, moments, x, y, step, dp, tp)
        if step in (1, options.steps):
            print(f"step {step:3}  loss {device.unpack(loss)[0]:.4f}")
    return device.collect(whole, weights.value, tp)[0]
