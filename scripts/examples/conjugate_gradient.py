"""Solve Poisson's equation on a plate by conjugate gradients. Each device holds a band of rows.

parallel-device run scripts/examples/conjugate_gradient.py --devices 2 --backend mpi -- --rows 400

Each iteration has two sums of one number and little work between them, so it shows what a small
collective costs.
"""

import argparse

import numpy as np

import parallel_device as pdev


def dot(a, b):
    return pdev.all_reduce(float(np.vdot(a, b)))


def solve(multiply, b, iterations, tolerance=0.0, dot=dot):
    """This device's part of x in A x = b, and the residual's norm. `multiply(p, out)` applies A."""
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    product, scratch = np.empty_like(b), np.empty_like(b)
    squared = dot(residual, residual)
    enough = tolerance**2 * squared
    for _ in range(iterations):
        if squared <= enough:  # it is the same on every device, so all leave together
            break
        multiply(direction, product)
        length = squared / dot(direction, product)
        x += np.multiply(direction, length, out=scratch)
        residual -= np.multiply(product, length, out=scratch)
        earlier, squared = squared, dot(residual, residual)
        direction *= squared / earlier
        direction += residual
    return x, squared**0.5


def neighbours(band):
    """The row above this band and the row below it, whoever holds them, or zeros off the plate."""
    ends = band[[0, -1]] if len(band) > 1 else band
    padded = pdev.halo(ends)
    return padded[0], padded[-1]


def laplacian(band, out, neighbours=neighbours):
    """Four times each cell, less the four beside it."""
    above, below = neighbours(band)
    np.multiply(band, 4, out=out)
    out[1:] -= band[:-1]
    out[:-1] -= band[1:]
    out[:, 1:] -= band[:, :-1]
    out[:, :-1] -= band[:, 1:]
    out[:1] -= above
    out[-1:] -= below


def make_sources(rows, columns):
    return np.random.default_rng(0).normal(size=(rows, columns))


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=30)
    parser.add_argument("--columns", type=int, default=20)
    parser.add_argument("--iterations", type=int, default=2000, help="at most")
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("every size must be at least 1")

    sources = device.split(make_sources(options.rows, options.columns))
    x, norm = device.execute(solve, laplacian, sources, options.iterations, 1e-14)
    print(f"{options.rows * options.columns:,} unknowns, residual {device.unpack(norm)[0]:.1e}")
    return device.concatenate(x)
