"""Each collective's backward rule, against JAX's numbers and against central differences."""

import json
from pathlib import Path

import autograd.numpy as anp
import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.autodiff import check_gradients, grad, shared

# JAX's gradients of the sum over devices of sum(weights * collective(inputs)).
RECORDED = json.loads(Path(__file__).with_name("recorded_gradients.json").read_text())


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["op"])
def test_gradients_equal_those_of_jax(make_device, case):
    def loss(x, weights):
        return anp.sum(weights * getattr(pdev, case["op"])(x, **case["kwargs"]))

    device = make_device(4)
    args = [device.pack(list(np.array(case[key]))) for key in ("inputs", "weights")]
    np.testing.assert_array_equal(device.collect(grad(loss), *args), case["grads"])


def there_and_back(x, over):
    rows, back = pdev.route(x, (np.arange(len(x)) * 5 + 1) % pdev.size(over), over=over)
    return back(anp.sin(rows) * (1 + pdev.rank()))


def lopsided(x, over):
    counts = [len(x) // 3, *[0] * (pdev.size(over) - 2), len(x) - len(x) // 3]
    return pdev.all_to_all(x, counts=counts, over=over)


def in_a_tree(x, over):
    tree = pdev.all_gather({"x": x, "count": len(x), "sum": anp.sum(x), "head": x[:1]}, over=over)
    return anp.concatenate([anp.ravel(tree["x"]), tree["sum"] * tree["count"], *tree["head"]])


USES = {
    "sum": lambda x, over: pdev.all_reduce(x.T @ x, over=over),
    "mean": lambda x, over: pdev.all_reduce(anp.sum(x), "mean", over=over),
    "weighted": lambda x, over: pdev.all_reduce(x.T @ x, "mean", weight=len(x) // 2, over=over),
    "broadcast": lambda x, over: pdev.broadcast(x, root=1, over=over),
    "all_gather": lambda x, over: pdev.all_gather(x, over=over),
    "all_gather last": lambda x, over: pdev.all_gather(x.T, axis=-1, over=over),
    "tree": in_a_tree,
    "reduce_scatter": lambda x, over: pdev.reduce_scatter(x.T @ x, "mean", axis=1, over=over),
    "all_to_all": lambda x, over: pdev.all_to_all(x, over=over),
    "all_to_all across": lambda x, over: pdev.all_to_all(x, split_axis=-1, over=over),
    "all_to_all counts": lopsided,
    "permute": lambda x, over: pdev.permute(x, [(0, 1)], over=over),
    "shift": lambda x, over: pdev.shift(x, over=over),
    "halo": lambda x, over: pdev.halo(x, 2, over=over),
    "halo none": lambda x, over: pdev.halo(x, 0, over=over),
    "halo periodic": lambda x, over: pdev.halo(x.T, 7, axis=-1, periodic=True, over=over),
    "route": there_and_back,
    "shared": lambda x, over: shared(anp.sum(x, axis=0), over=over),
}


def loss_through(use, over):
    def loss(x):
        y = USES[use](x, over)
        return anp.sum(anp.sin(y + pdev.rng().normal(size=anp.shape(y))))

    return loss


def ragged(device):
    rng = np.random.default_rng(0)
    return device.pack([rng.normal(size=(rows, 2)) for rows in (1, 3, 2, 0)])


@pytest.mark.parametrize("over", [None, "dp", [2, 0, 3, 1]], ids=str)
@pytest.mark.parametrize("use", USES)
def test_rules_match_central_differences_on_ragged_shards(make_device, use, over):
    device = make_device({"dp": 2, "tp": 2}, seed=0)
    check_gradients(device, loss_through(use, over), ragged(device))


@pytest.mark.parametrize("use", USES)
@pytest.mark.slow
def test_rules_can_be_differentiated_again(make_device, use):
    def steepness(x):
        return anp.sum(anp.cos(grad(loss_through(use, None))(x)))

    device = make_device(4, seed=0)
    check_gradients(device, steepness, ragged(device))
