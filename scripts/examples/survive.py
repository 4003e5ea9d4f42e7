"""Lose a worker in mid-training, restart, and end with the weights of an uninterrupted run.

parallel-device run scripts/examples/survive.py --devices 3 --backend mpi

Only an MPI device has a process to lose. On any other, this trains without interruption.
"""

import argparse
import contextlib
import os
import signal
import tempfile

import numpy as np

import parallel_device as pdev

ROWS, FEATURES = 60, 5000
RATE = 0.001
SAVE_EVERY = 4
RESTARTS = 3  # a worker that dies every time must not keep the program going for ever


def train_step(weights, x, y, doomed):
    gradient = x.T @ (x @ weights - y)
    if doomed and pdev.rank() == pdev.size() - 1:
        os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out
    return weights - RATE * pdev.all_reduce(gradient) / ROWS


def loss(weights, x, y):
    return pdev.all_reduce(((x @ weights - y) ** 2).sum()) / ROWS


def train(device, folder, steps, lose_at=None):
    """Go on from the checkpoint, if any. A restart loses every tensor, so all are made here."""
    x = np.random.default_rng(0).normal(size=(ROWS, FEATURES))
    x, y = device.split((x, np.sin(x[:, 0])))
    state = {"weights": device.replicate(np.zeros(FEATURES)), "step": 0}
    with contextlib.suppress(FileNotFoundError):  # nothing has been saved yet
        state = device.load(folder)
        print(f"Resuming after step {state['step']}")
    weights = state["weights"]
    for step in range(state["step"] + 1, steps + 1):
        weights = device.execute(train_step, weights, x, y, step == lose_at)
        if step % SAVE_EVERY == 0:
            device.save(folder, {"weights": weights, "step": step}, layout=pdev.Replicated())
            print(f"step {step:3}  loss {device.collect(loss, weights, x, y)[0]:.4f}  saved")
    return device.unpack(weights)[0]


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--lose-at", type=int, default=7, metavar="STEP", help="0 loses no worker")
    parser.add_argument("--shared", metavar="FOLDER", help="a folder that all hosts can see")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.shared is not None and not os.path.isdir(options.shared):
        parser.error(f"--shared {options.shared} is not a folder")

    with tempfile.TemporaryDirectory(dir=options.shared) as folder:
        if not hasattr(device, "restart"):
            return train(device, folder, options.steps)
        lose_at = options.lose_at
        for _ in range(RESTARTS):
            try:
                return train(device, folder, options.steps, lose_at)
            except pdev.UnavailableError as error:
                print(f"Restarting: {error}")
                device.restart()
                lose_at = None
        return train(device, folder, options.steps)
