"""Time one training step of a transformer with 64 billion parameters under several plans.

parallel-device simulate scripts/examples/parallel_plans.py \\
    --cluster scripts/examples/cluster.toml --devices dp=512 --devices dp=64,tp=8 \\
    --devices dp=8,tp=64 --devices pp=8,dp=64 --devices pp=4,dp=16,tp=8

The mesh is the plan: `dp` splits the batch, `tp` each layer's matrices, and `pp` the layers.
An axis that is left out has size 1. The last axis has consecutive ranks, so it gets the fast links.

Phantoms stand for the arrays and `work` for the products, so nothing large is computed. It leaves
out attention scores, embeddings and the optimizer's time, and no transfer overlaps computation.
"""

import argparse
import itertools

import parallel_device as pdev
from parallel_device.simulation import Phantom

STATE_BYTES = 16  # a parameter: its weight and gradient in 16 bits, and three floats for Adam


def one_pass(plan, model, parameters, *, backward):
    """All microbatches go through the stages, which hand them on in lockstep."""
    stages = plan["pp"]
    microbatches = model.microbatches if stages > 1 else 1
    tokens = -(-model.tokens // (plan["dp"] * microbatches))
    activations = Phantom((tokens, model.width), "float16")
    # Each layer sums its activations twice. One call for them all keeps the simulation quick.
    partial_sums = Phantom((2 * model.layers // stages, *activations.shape), "float16")

    order = list(range(stages))[:: -1 if backward else 1]
    place = order.index(pdev.rank("pp")) if stages > 1 else 0
    for tick in range(microbatches + stages - 1):
        if tick > 0:
            pdev.permute(activations, itertools.pairwise(order), over="pp", label="activations")
        if 0 <= tick - place < microbatches:
            pdev.work(flops=(4 if backward else 2) * parameters * tokens)
            if plan["tp"] > 1:
                pdev.all_reduce(partial_sums, over="tp", label="layers")


def sum_gradients(parameters):
    pdev.all_reduce(Phantom(parameters, "float16"), over="dp", label="gradients")


def main(device):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--width", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=2**22, help="in the whole batch")
    parser.add_argument("--microbatches", type=int, default=8)
    model = parser.parse_args()
    if min(vars(model).values()) < 1:
        parser.error("every size must be at least 1")
    plan = {"dp": 1, "tp": 1, "pp": 1} | dict(device.mesh)
    if len(plan) > 3:
        parser.error("name the axes dp, tp and pp, as in --devices dp=64,tp=8")
    if model.layers % plan["pp"] or model.width % plan["tp"]:
        parser.error("pp must divide --layers, and tp must divide --width")

    parameters = 12 * model.layers * model.width**2 // (plan["tp"] * plan["pp"])
    print(f"Each device holds {parameters * STATE_BYTES / 1e9:,.0f} GB of weights and their state")
    device.execute(lambda: one_pass(plan, model, parameters, backward=False))
    device.execute(lambda: one_pass(plan, model, parameters, backward=True))
    if plan["dp"] > 1:
        device.execute(lambda: sum_gradients(parameters))
