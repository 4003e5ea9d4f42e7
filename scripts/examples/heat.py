"""Spread heat over a plate whose edges are kept at zero. Each device holds a band of rows.

parallel-device run scripts/examples/heat.py --devices 4 -- --rows 2000 --columns 2000
"""

import argparse

import numpy as np

import parallel_device as pdev

RATE = 0.2  # the explicit scheme is stable up to 0.25


def diffuse(band, steps):
    for _ in range(steps):
        # The row above and the row below, whoever holds them, and zeros beyond the plate.
        padded = pdev.halo(band)
        neighbours = padded[:-2] + padded[2:]
        neighbours[:, 1:] += band[:, :-1]
        neighbours[:, :-1] += band[:, 1:]
        band = band + RATE * (neighbours - 4 * band)
    return band


def make_plate(rows, columns):
    return np.random.default_rng(0).uniform(0, 100, (rows, columns))


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--columns", type=int, default=40)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("every size must be at least 1")

    start = make_plate(options.rows, options.columns)
    end = device.concatenate(device.execute(diffuse, device.split(start), options.steps))
    for step, plate in (0, start), (options.steps, end):
        print(f"step {step:3}  mean {plate.mean():.2f}  hottest {plate.max():.2f}")
    return end
