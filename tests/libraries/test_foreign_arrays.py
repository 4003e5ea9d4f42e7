"""Torch tensors and JAX arrays, wherever an array is taken."""

import operator
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import parallel_device as pdev
from parallel_device import stress

MAKERS = {
    "torch": lambda x: torch.tensor(x, dtype=torch.float32),
    "torch bfloat16": lambda x: torch.tensor(x, dtype=torch.bfloat16),
    "torch float8": lambda x: torch.tensor(x).to(torch.float8_e4m3fn),
    "jax": lambda x: jnp.asarray(x, jnp.float32),
    "jax bfloat16": lambda x: jnp.asarray(x, jnp.bfloat16),
}
each_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def kind(x):
    return type(x), x.dtype


def values(x):
    return x.float().numpy() if isinstance(x, torch.Tensor) else np.asarray(x, np.float32)


def every_call(x):
    rank, tree = pdev.rank(), {"x": x, "n": 1}
    sending = pdev.start(pdev.send, tree, 1 - rank)
    rows, back = pdev.route(x, np.arange(len(x)) % 2)
    pdev.assert_replicated(pdev.all_reduce(x))
    results = [
        *(call(x) for call in (pdev.all_reduce, pdev.scan, pdev.reduce_scatter, pdev.all_gather)),
        *(call(tree)["x"] for call in (pdev.shift, pdev.all_reduce, pdev.broadcast)),
        *(call(x, root=1) for call in (pdev.reduce, pdev.gather)),
        *(call(x if rank else None, root=1) for call in (pdev.broadcast, pdev.scatter)),
        *(pdev.all_to_all(x), pdev.halo(x), pdev.permute(x, [(0, 1)]), rows, back(rows)),
        *(pdev.all_reduce([x] * 4, "max")[3], pdev.start(pdev.all_reduce, x, "mean").wait()),
        pdev.recv()["x"],
    ]
    sending.wait()
    return [(kind(each), values(each)) for each in results if each is not None]


@each_kind
@pytest.mark.parametrize("length", [3, 70_000])
def test_results_come_back_as_the_same_kind(make_device, make, length):
    device = make_device(2)
    parts = np.random.default_rng(0).integers(0, 4, (2, length)).astype(np.float32)
    expected = device.collect(lambda: every_call(parts[pdev.rank()]))
    found = device.collect(lambda: every_call(make(parts[pdev.rank()])))
    for plain, foreign in zip(expected, found, strict=True):
        assert {each for each, _ in foreign} == {kind(make([1.0]))}
        np.testing.assert_equal([x for _, x in foreign], [x for _, x in plain])


@each_kind
def test_tensors_and_variables_keep_the_kind(make_device, make):
    device, x = make_device(2), make([1.0, 2.0, 3.0])
    shards, variable = device.split(x), device.variable({"x": x, "steps": 0})
    future = device.submit(lambda x: x, shards)
    for argument in shards, future, device.replicate(x), device.pack([x, x]):
        assert device.collect(kind, argument) == [kind(x)] * 2
    assert device.collect(lambda: kind(pdev.all_gather(shards))) == [kind(x)] * 2
    variable.assign_add({"x": x, "steps": 1})
    assert device.collect(lambda: kind(variable.value["x"])) == [kind(x)] * 2
    for whole, factor in [
        (device.concatenate(future.result()), 1),
        (device.concatenate(device.split(x, layout=pdev.Split()), layout=pdev.Split()), 1),
        (device.unpack(variable.value)[1]["x"], 2),
    ]:
        assert kind(whole) == kind(x) and values(whole).tolist() == [factor, 2 * factor, 3 * factor]


def test_each_member_gets_the_kind_that_it_gave(make_device):
    makers = [np.ones, torch.ones, jnp.ones]

    def step():
        make = makers[pdev.rank()]
        return make(1, dtype=torch.float32 if make is torch.ones else np.float32)

    device = make_device(3)
    totals = device.collect(lambda: pdev.all_reduce(step()))
    assert all(map(isinstance, totals, (np.ndarray, torch.Tensor, jax.Array)))
    assert [total.item() for total in totals] == [3, 3, 3]
    with pytest.raises(pdev.MismatchError, match=r"(?s)kind of array.*torch tensor.*one kind"):
        device.execute(step)


def test_a_torch_value_that_devices_would_share_is_each_ones_own(make_device):
    def add_rank(x):
        x += pdev.rank() + 1
        pdev.barrier()
        return x.tolist()

    device, zeros = make_device({"a": 1, "b": 2}), torch.zeros(1)
    for tensor in (
        device.replicate(zeros),
        device.split(zeros, over="a"),
        device.split(zeros, layout=pdev.Replicated()),
        device.pack([zeros, zeros]),
        device.execute(lambda: zeros),
    ):
        assert device.collect(add_rank, tensor) == [[1], [2]]
    variable = device.variable(zeros)
    for step in pdev.all_reduce, pdev.broadcast, pdev.shift, lambda _: variable.value:
        assert device.collect(lambda step=step: add_rank(step(zeros))) == [[1], [2]]
    assert zeros.tolist() == [0] and device.concatenate(variable.value).tolist() == [0, 0]


def test_a_gradient_does_not_leak_into_the_next_step(make_device):
    def gradient(w):
        (3 * w.requires_grad_()).sum().backward()
        return w.grad.item()

    device = make_device(2)
    w = device.replicate(torch.ones(1))
    assert device.collect(gradient, w) == device.collect(gradient, w) == [3, 3]


@pytest.mark.needs("shared_memory")
def test_a_plain_torch_argument_is_the_same_object_and_shards_are_views(make_device):
    device, x = make_device(2), torch.arange(4)
    assert device.collect(lambda tree: tree[0] is x, [x, np.ones(1)]) == [True, True]
    assert device.collect(torch.Tensor.data_ptr, device.split(x))[1] == x[2:].data_ptr()


@pytest.mark.parametrize("length", [2, 100_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_torch_tensor_is_reduced_in_place(make_device, length, dtype):
    def step():
        gradients = [torch.full((length, 2), pdev.rank() + 1.0, dtype=dtype).T for _ in range(2)]
        results = pdev.all_reduce(gradients, "mean", out=gradients)
        return all(map(operator.is_, results, gradients)), gradients[1].unique().tolist()

    assert make_device(2).collect(step) == [(True, [1.5])] * 2


def test_a_lazy_conjugate_is_read_as_it_shows(make_device):
    def step():
        conjugate = torch.tensor([1 + 2j]).conj()
        return pdev.all_reduce(conjugate).item(), pdev.all_reduce(conjugate.imag).item()

    assert make_device(2).collect(step) == [(2 - 4j, -4)] * 2


@pytest.mark.parametrize(
    ("make", "advice", "follow"),
    [
        (lambda: torch.ones(2, requires_grad=True), r"its \.detach\(\)", torch.Tensor.detach),
        (lambda: torch.ones(2).to_sparse(), r"its \.to_dense\(\)", torch.Tensor.to_dense),
    ],
    ids=["gradient", "sparse"],
)
def test_the_advice_for_an_unfit_torch_tensor_works(make_device, make, advice, follow):
    device = make_device(2)
    with pytest.raises(pdev.InvalidArgumentError, match=advice):
        device.execute(lambda: pdev.all_reduce(make()))
    with pytest.raises(pdev.InvalidArgumentError, match=advice):
        device.execute(make)
    assert device.collect(lambda: pdev.all_reduce(follow(make())).tolist()) == [[2, 2]] * 2


def test_parameters_are_taken_under_no_grad(make_device):
    def step():
        with torch.no_grad():
            return pdev.all_reduce(torch.nn.Parameter(torch.ones(1))).item()

    assert make_device(2).collect(step) == [2, 2]


def test_a_tensor_on_another_kind_of_device_is_refused_by_name(make_device):
    device = make_device(2)
    for use in device.split, lambda x: device.execute(lambda: pdev.broadcast(x)):
        with pytest.raises(pdev.InvalidArgumentError, match=r'x\["w"\] is a torch tensor on meta'):
            use({"w": torch.ones(2, device="meta")})


def test_options_may_be_their_arrays_too(make_device):
    def step():
        mean = pdev.all_reduce(4.0 * pdev.rank(), "mean", weight=torch.tensor(1 + 2 * pdev.rank()))
        return mean, len(pdev.all_to_all(np.ones(2), counts=jnp.array([2, 0])))

    assert make_device(2).collect(step) == [(3, 4), (3, 0)]


def test_devices_follow_the_hosts_choice_of_64_bits(make_device):
    device = make_device(2)
    assert device.collect(lambda: jnp.zeros(()).itemsize) == [4, 4]
    jax.config.update("jax_enable_x64", True)
    try:
        x = device.replicate(jnp.array(0.1))
        assert device.collect(lambda x: pdev.all_reduce(x).item(), x) == [0.2, 0.2]
    finally:
        jax.config.update("jax_enable_x64", False)
    assert device.collect(lambda: jnp.zeros(()).itemsize) == [4, 4]


def test_what_cannot_be_written_is_no_buffer(make_device):
    device = make_device(2)

    def step(make):
        return pdev.all_reduce(torch.arange(2.0), out=make()).tolist()

    for make in lambda: jnp.ones(2), lambda: torch.ones(1).expand(2):
        with pytest.raises(pdev.InvalidArgumentError, match=r"out cannot be written.*clone"):
            device.execute(step, make)
    assert device.collect(step, lambda: torch.ones(1).expand(2).clone()) == [[0, 2]] * 2


def test_the_advice_for_an_unfit_jax_array_works(make_device):
    device = make_device(2)
    with pytest.raises(pdev.InvalidArgumentError, match="outside jit"):
        device.execute(lambda: jax.jit(lambda x: pdev.all_reduce(x))(1.0))
    with pytest.raises(pdev.InvalidArgumentError, match="key_data"):
        device.execute(lambda: pdev.broadcast(jax.random.key(7)))
    keys = device.collect(lambda: pdev.broadcast(jax.random.key_data(jax.random.key(7))).tolist())
    assert keys == [[0, 7]] * 2


@each_kind
def test_numpys_operations_on_a_tensor_keep_the_kind(make_device, make):
    device, x = make_device(2), make([1.0, 2.0, 3.0, 4.0])
    t = device.split(x)
    result = device.concatenate(np.maximum(t + t, t.max())[::-1].astype(t.dtype))
    assert kind(result) == kind(x) and values(result).tolist() == [4, 2, 8, 6]
    assert device.unpack(t.size) == [2, 2]


def test_a_torch_tensor_inside_an_object_is_copied_alone_and_loses_no_gradient(make_device):
    device = make_device(2)
    gathered = device.collect(lambda: pdev.all_gather_object(torch.ones(1000)[:1]))[0]
    assert [each.untyped_storage().nbytes() for each in gathered] == [4, 4]
    with pytest.raises(pdev.InvalidArgumentError, match="detach"):
        device.execute(lambda: pdev.all_reduce(2 * torch.ones(1, requires_grad=True), operator.add))
    assert device.collect(lambda: pdev.shift(torch.nn.Linear(1, 3)).out_features) == [3, 3]


def test_a_function_reduces_torch_tensors_as_they_are(make_device):
    def step():
        x = torch.arange(2) + pdev.rank()
        return pdev.all_reduce(x, torch.maximum).tolist(), pdev.reduce_scatter(x, torch.add).numel()

    assert make_device(2).collect(step) == [([1, 2], 1)] * 2


def test_no_library_is_imported_first():
    program = (
        "import sys, parallel_device as pdev\n"
        "with pdev.ParallelDevice(2) as device:\n"
        "    device.collect(lambda: pdev.broadcast({1}))\n"
        "    device.map_tasks(str, [1])\n"
        "print({'torch', 'jax', 'ml_dtypes', 'h5py', 'pandas', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@each_kind
def test_the_stress_runner_compares_their_values(make):
    def program(device):
        def step():
            return pdev.send(pdev.rank(), 0) if pdev.rank() else [pdev.recv(), pdev.recv()]

        return make([float(each) for each in device.collect(step)[0]])

    [failure] = stress.explore(program, devices=3, runs=50, seed=0).failures
    assert failure.kind == "nondeterminism"
