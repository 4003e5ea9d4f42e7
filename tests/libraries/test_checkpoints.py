"""Checkpoints of small floats, torch tensors and JAX arrays."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import parallel_device as pdev
from parallel_device import Replicated, Split
from parallel_device.simulation import Phantom

FIXTURE = Path(__file__).parents[1] / "host" / "checkpoint" / "version-2"
FLOATS = [name for name in dir(ml_dtypes) if name.startswith(("bfloat", "float"))]


def every_value(name):
    """All bit patterns, so every NaN too."""
    dtype = np.dtype(getattr(ml_dtypes, name))
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def exactly(array):
    return type(array), array.dtype, array.shape, array.tobytes()


def test_small_floats_come_back_bit_for_bit(make_device, tmp_path):
    old, new = make_device(2), make_device(3)
    arrays = {name: every_value(name) for name in FLOATS}
    state = {
        "split": old.split(arrays),
        "variable": old.variable(arrays),
        "host": {name: (x[::-1], x[-2]) for name, x in arrays.items()},
    }
    old.save(tmp_path, state, layout={"split": Split(0), "variable": Replicated(), "host": None})
    for device in old, new:
        like = state | {"split": arrays, "variable": arrays}
        found = device.load(tmp_path, like=like, strict=True)
        for name, x in arrays.items():
            assert exactly(device.concatenate(found["split"][name])) == exactly(x)
            assert exactly(found["variable"][name].components[-1]) == exactly(x)
            assert list(map(exactly, found["host"][name])) == [exactly(x[::-1]), exactly(x[-2])]


def test_equal_bits_of_different_dtypes_stay_apart(make_device, tmp_path):
    device = make_device(2)
    dtypes = [np.uint8, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    device.save(tmp_path, device.replicate([np.zeros(3, dtype) for dtype in dtypes]))
    assert [tensor.dtype for tensor in device.load(tmp_path)] == dtypes
    with pytest.raises(pdev.InvalidArgumentError, match=r"is uint8 .* gives float8_e4m3fn"):
        device.load(tmp_path, like=[np.zeros(3, "u1")] * 3, strict=True)


def test_the_advice_for_other_dtypes_of_ml_dtypes_works(tmp_path):
    record = np.ones(2, [("w", ml_dtypes.bfloat16)])
    swapped = np.ones(2, ml_dtypes.bfloat16).astype(np.dtype(ml_dtypes.bfloat16).newbyteorder())
    with pdev.ParallelDevice(1) as device:
        for unfit, fit in [
            (np.ones(2, ml_dtypes.int4), np.ones(2, ml_dtypes.int4).astype("i1")),
            (swapped, swapped.astype("f4")),
            (record, record["w"]),
        ]:
            with pytest.raises(pdev.InvalidArgumentError, match=r"astype, or save the fields"):
                device.save(tmp_path, unfit)
            device.save(tmp_path, fit)
            assert device.load(tmp_path).tolist() == [1, 1]


def test_version_2_still_loads_with_its_libraries():
    with pdev.ParallelDevice({"dp": 3}) as device:
        state = device.load(FIXTURE)
        assert torch.equal(device.concatenate(state["torch"]), torch.arange(5))
    assert isinstance(state["jax"], jax.Array)
    bits = np.array([0x3F80, 0x7F81], "u2")
    assert exactly(state["bfloat16"]) == exactly(bits.view(ml_dtypes.bfloat16))


def test_a_process_imports_only_what_it_loads():
    program = f"""
import sys, parallel_device as pdev
with pdev.ParallelDevice(1) as device:
    for key in "bytes", "bfloat16":
        print(device.load({str(FIXTURE)!r}, select=[key])[key].dtype, end=" ")
        print(*{{"ml_dtypes", "torch", "jax"}} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines() == ["object ", "bfloat16 ml_dtypes"]


def fresh():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    return model, torch.optim.Adam(model.parameters())


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(12.0).reshape(4, 3))[0].sum().backward()
    optimizer.step()
    return [each.tolist() for each in model.state_dict().values()]


def test_torch_training_goes_on_where_it_stopped(make_device, tmp_path):
    device, (model, optimizer) = make_device(2), fresh()
    train(model, optimizer)
    device.save(tmp_path, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    again, its_optimizer = fresh()
    again.load_state_dict(device.load(tmp_path)["model"])
    like = {"model": again.state_dict(keep_vars=True), "optimizer": None}
    its_optimizer.load_state_dict(device.load(tmp_path, like=like, strict=True)["optimizer"])
    assert train(again, its_optimizer) == train(model, optimizer)


def test_models_that_live_on_devices_go_to_another_mesh(make_device, tmp_path):
    def linear(value):
        model = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.constant_(model.weight, value)
        return model

    def restore(model, state):
        model.load_state_dict(state)
        return model.weight.tolist()

    old, new = make_device(2), make_device(1)
    state = old.execute(lambda model: model.state_dict(), old.create(linear, 3))
    old.save(tmp_path, state, layout=Replicated())
    assert new.collect(restore, new.create(linear, 0), new.load(tmp_path)) == [[[3, 3]]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "bool"])
@pytest.mark.parametrize("library", [torch, jnp], ids=["torch", "jax"])
def test_an_array_comes_back_as_the_kind_that_it_was(make_device, tmp_path, library, dtype):
    device = make_device(2)
    x = library.asarray(np.eye(3, 2), dtype=getattr(library, dtype))
    state = [device.split(x, 1), device.variable(x), x.T, x[0, 0], x[:0]]
    device.save(tmp_path, state, layout=[Split(1), Replicated(), None, None, None])
    split, variable, *host = device.load(tmp_path, like=state, strict=True)
    assert repr(device.load(tmp_path)) == repr([split, variable, *host])
    found = [device.concatenate(split, 1), variable.components[1], *host]
    for one, other in zip(found, [x, x, *state[2:]], strict=True):
        assert (type(one), one.dtype, one.tolist()) == (type(x), x.dtype, other.tolist())


def test_each_device_owns_its_loaded_torch_replica(make_device, tmp_path):
    device = make_device(2)
    device.save(tmp_path, device.replicate(torch.zeros(2)))
    assert len(json.loads((tmp_path / "manifest.json").read_text())["arrays"]) == 1

    def step(x):
        x += pdev.rank() + 1
        pdev.barrier()
        return x.tolist()

    assert device.collect(step, device.load(tmp_path)) == [[1, 1], [2, 2]]


def test_an_array_in_like_decides_the_kind(make_device, tmp_path):
    device = make_device(2)
    x = np.ones(2, "f4")
    device.save(tmp_path, [torch.ones(2), device.replicate(jnp.ones(2)), x, device.replicate(x)])

    def kinds(like):
        found = device.load(tmp_path, like=like)
        return [type(getattr(each, "components", [each])[0]) for each in found]

    assert kinds(np.empty(0)) == kinds([x, device.replicate(x), None, None]) == [np.ndarray] * 4
    assert kinds(torch.empty(0)) == [torch.Tensor] * 4
    assert kinds([0, Phantom(2), 0, 0])[:3] == [
        torch.Tensor,
        type(jnp.ones(1)),
        np.ndarray,
    ]


def test_strict_needs_no_data_in_like(tmp_path):
    with pdev.ParallelDevice(1) as device:
        device.save(tmp_path, torch.ones(2, 3, dtype=torch.bfloat16))
        meta = torch.empty(2, 3, dtype=torch.bfloat16, device="meta")
        for like in meta, jax.ShapeDtypeStruct((2, 3), jnp.bfloat16):
            assert device.load(tmp_path, like=like, strict=True).sum() == 6
        with pytest.raises(pdev.InvalidArgumentError, match=r"is bfloat16 of shape \(3, 2\), but"):
            device.load(tmp_path, like=meta.T, strict=True)


@pytest.mark.parametrize("dtype", ["U1", "T"])
def test_a_library_that_cannot_hold_an_array_is_named(tmp_path, dtype):
    with pdev.ParallelDevice(1) as device:
        device.save(tmp_path, np.array(["a"], dtype))
        for like in torch.empty(0), jnp.empty(0):
            with pytest.raises(pdev.FailedPreconditionError, match="cannot have the dtype"):
                device.load(tmp_path, like=like)
        assert device.load(tmp_path, like=np.empty(0)).tolist() == ["a"]


def test_a_tensor_with_a_gradient_is_saved_once_detached(tmp_path):
    weights = torch.ones(2, requires_grad=True)
    with pdev.ParallelDevice(1) as device:
        with pytest.raises(pdev.InvalidArgumentError, match=r'state\["w"\] .*\.detach\(\)'):
            device.save(tmp_path, {"w": weights})
        device.save(tmp_path, {"w": weights.detach()})


WIDE_JAX = """
import sys, jax, numpy as np, parallel_device as pdev
from parallel_device.mpi import MpiDevice

def attempt(call):
    try:
        print(call())
    except pdev.FailedPreconditionError as error:
        print("JAX_ENABLE_X64=1" in str(error) and "refused")

with pdev.ParallelDevice(1) as threads, MpiDevice(1) as ranks:
    threads.save(sys.argv[1], threads.replicate(np.array(0.1)))
    attempt(lambda: threads.load(sys.argv[1], like=jax.numpy.empty(0)).item())
    jax.config.update("jax_enable_x64", True)
    attempt(lambda: ranks.load(sys.argv[1], like=jax.numpy.empty(0)).item())
    attempt(lambda: ranks.save(sys.argv[1], ranks.replicate(jax.numpy.array(0.1))))
"""


@pytest.mark.parametrize(("wide", "printed"), [("0", "refused 0.1 None"), ("1", "0.1 0.1 None")])
def test_jax_never_narrows_a_checkpoint_in_silence(tmp_path, wide, printed):
    command = [sys.executable, "-c", WIDE_JAX, tmp_path]
    output = subprocess.check_output(command, text=True, env=os.environ | {"JAX_ENABLE_X64": wide})
    assert output.split() == printed.split()
