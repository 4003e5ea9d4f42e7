"""A mixture-of-experts layer: each token goes to the device that holds its expert, and back.

parallel-device run scripts/examples/experts.py --devices 4 -- --tokens 100000 --width 256
"""

import argparse

import numpy as np

import parallel_device as pdev


def mix(tokens, gate, experts, expert_ids):
    """This device has some of the tokens, all of the gate, and some of the experts."""
    owners = pdev.all_gather(np.full(len(experts), pdev.rank()))  # a rank for each expert
    logits = tokens @ gate
    choices = logits.argmax(axis=1)
    confidence = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1, keepdims=True)

    # Any number of tokens may arrive, so none is dropped and nothing is padded.
    (guests, wanted), back = pdev.route((tokens, choices), owners[choices])
    results = np.empty_like(guests)
    for expert_id, weights in zip(expert_ids, experts, strict=True):
        chosen = wanted == expert_id
        results[chosen] = np.tanh(guests[chosen] @ weights)
    return confidence * back(results), len(guests)


def make_layer(tokens, width, experts):
    rng = np.random.default_rng(0)
    gate = rng.normal(0, width**-0.5, (width, experts))
    weights = rng.normal(0, width**-0.5, (experts, width, width))
    return rng.normal(size=(tokens, width)), gate, weights


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=101)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--experts", type=int, default=8)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("every size must be at least 1")

    tokens, gate, experts = make_layer(options.tokens, options.width, options.experts)
    tokens, experts, expert_ids = device.split((tokens, experts, np.arange(len(experts))))
    output, served = device.execute(mix, tokens, device.replicate(gate), experts, expert_ids)
    print("tokens served by each device:", *device.unpack(served))
    return device.concatenate(output)
