"""Causal attention over a sequence that is split between the devices.

parallel-device run scripts/examples/ring_attention.py --devices 3 -- --tokens 4096

Queries stay where they are, and blocks of keys and values go round the ring. No device ever
holds the whole matrix of scores.
"""

import argparse

import numpy as np

import parallel_device as pdev


def attend(queries, keys, values, positions):
    # The softmax so far: each query's highest score, and two sums that are scaled by exp(-peak).
    peak = np.full((len(queries), 1), -np.inf)
    total = np.zeros((len(queries), 1))
    output = np.zeros((len(queries), values.shape[1]))
    key_positions = positions
    for hop in range(pdev.size()):
        if hop:
            keys, values, key_positions = pdev.shift((keys, values, key_positions))
        visible = key_positions <= positions[:, None]
        if not visible.any():  # the block is empty, or all in the future
            continue
        scores = np.where(visible, queries @ keys.T / np.sqrt(keys.shape[1]), -np.inf)
        # Every query sees itself in the first block, so from then on its peak is finite.
        new_peak = np.maximum(peak, scores.max(axis=1, keepdims=True))
        weights, rescale = np.exp(scores - new_peak), np.exp(peak - new_peak)
        total = total * rescale + weights.sum(axis=1, keepdims=True)
        output = output * rescale + weights @ values
        peak = new_peak
    return output / total


def make_sequence(tokens, width):
    return tuple(np.random.default_rng(0).normal(size=(3, tokens, width)))


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=101)
    parser.add_argument("--width", type=int, default=16)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("every size must be at least 1")

    queries, keys, values = make_sequence(options.tokens, options.width)
    blocks = device.split((queries, keys, values, np.arange(options.tokens)))
    output = device.concatenate(device.execute(attend, *blocks))
    print(f"{len(output)} tokens; the last one's output begins {output[-1, :3].round(4)}")
    return output
