"""`map` over torch and JAX arrays, and small floats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import parallel_device as pdev
from tests.contract.arrays import assert_same


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("library", [torch, jnp])
def test_the_function_gets_the_same_kind_and_decides_the_results(make_device, library, dtype):
    device, x = make_device(2), library.arange(20, dtype=getattr(library, dtype))
    kind = torch.Tensor if library is torch else jax.Array
    name = library.__name__

    def fn(x):
        return 2 * x, np.full(len(x), type(x).__module__[:3] == name[:3])

    for options in {"chunk_rows": 5}, {"halo": 1}, {"ragged": True, "chunk_rows": 5}:
        doubled, is_same_kind = device.map(fn, x, **options)
        assert isinstance(doubled, kind) and doubled.dtype == x.dtype and (doubled == 2 * x).all()
        assert_same(is_same_kind, np.full(20, True))
    total, rows = device.map_reduce(lambda x: (x.sum(), len(x)), x, chunk_rows=5)
    assert isinstance(total, kind) and total.dtype == x.dtype and (total, rows) == (190, 20)


def test_a_torch_chunk_is_its_own_and_brings_no_more_than_its_rows(make_device):
    x = torch.zeros(1000)

    def fn(x):
        return x.add_(x.untyped_storage().nbytes())

    assert make_device(2).map(fn, x, chunk_rows=250).unique().tolist() == [1000]
    assert not x.any()


def test_a_torch_tensor_is_filled_and_may_be_the_input(make_device):
    device, x = make_device(2), torch.arange(20.0).bfloat16()
    assert device.map(lambda x: x.roll(1).maximum(x[:1]), x, out=x, halo=1, chunk_rows=2) is x
    assert x[1:].tolist() == list(range(19))
    with pytest.raises(pdev.InvalidArgumentError, match="overlaps other rows"):
        device.map(abs, x[1:], out=x[:-1])


def test_a_jax_array_cannot_be_filled(make_device):
    device, x = make_device(2), jnp.ones(2)
    with pytest.raises(pdev.InvalidArgumentError, match=r"out is a JAX array.*Drop out="):
        device.map(abs, x, out=x)
    assert_same(device.map(abs, x, out=np.empty(2, "f4")), np.ones(2, "f4"))


def test_chunks_must_return_one_kind(make_device):
    with pytest.raises(pdev.MismatchError, match="a torch tensor"):
        make_device(2).map(lambda x: x.numpy() if x[0] else x, torch.arange(2))


def test_advice_on_gradients_works(make_device):
    device, model, x = make_device(2), torch.nn.Linear(2, 1), torch.ones(4, 2)
    with torch.no_grad(), pytest.raises(pdev.InvalidArgumentError, match="inside the function"):
        device.map(model, x)

    def predict(x):
        with torch.no_grad():
            return model(x)

    for fn in predict, lambda x: model(x).detach():
        assert torch.allclose(device.map(fn, x), predict(x))
    with pytest.raises(pdev.InvalidArgumentError, match=r"arrays\[0\].*detach"):
        device.map(abs, model.weight)
    assert device.map(abs, model.weight.detach()).equal(abs(model.weight))


@pytest.mark.parametrize("fn", [lambda x: x, lambda x: x[0]])
@pytest.mark.parametrize("op", ["sum", np.add])
def test_bfloat16_is_folded_in_float32(make_device, fn, op):
    x = np.array([256, 1, 1, 1, 1], bfloat16)
    assert_same(make_device(2).map_reduce(fn, x, op=op), fn(np.array([260], bfloat16)))
