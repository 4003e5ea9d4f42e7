"""Ufuncs and users' functions as the `op` of a reduction."""

import collections
import decimal
import functools
import itertools
import operator

import numpy as np
import pytest

import parallel_device as pdev


def all_reductions(x, op):
    return (
        pdev.all_reduce(x, op),
        pdev.reduce(x, op, root=1),
        pdev.start(pdev.scan, x, op).wait(),
        pdev.reduce_scatter(x, op),
    )


@pytest.mark.parametrize("length", [5, 40_000])
def test_a_ufunc_folds_in_rank_order(make_device, length):
    device, rng = make_device(3), np.random.default_rng(0)
    whole, real = rng.integers(0, 4, (3, length), np.int32), rng.normal(size=(3, length))
    for op, xs in [
        *itertools.product([np.bitwise_xor, np.lcm, np.logical_and, np.hypot, np.power], [whole]),
        *itertools.product([np.logaddexp, np.fmax, np.logical_xor, np.subtract], [real]),
        (np.add, whole > 1),
        (np.multiply, real * (1 + 2j)),
        (lambda a, b: 2 * a - b, real),
    ]:
        total = functools.reduce(op, xs)
        prefixes = list(itertools.accumulate(xs, op))
        results = device.collect(all_reductions, device.pack(list(xs)), op)
        for rank, (everywhere, on_root, prefix, shard) in enumerate(results):
            np.testing.assert_array_equal(everywhere, total, strict=True)
            np.testing.assert_array_equal(on_root, total if rank == 1 else None)
            np.testing.assert_array_equal(prefix, prefixes[rank].astype(prefix.dtype))
            np.testing.assert_array_equal(shard, np.array_split(total, 3)[rank], strict=True)


def test_a_ufunc_is_applied_to_each_leaf_and_keeps_its_kind(make_device):
    def step():
        bit = 1 << pdev.rank()
        tree = {"huge": bit << 100, "numpy": np.uint8(bit), "arrays": [np.array([bit])] * 4}
        return (
            pdev.all_reduce(tree, np.bitwise_or),
            pdev.all_reduce(pdev.rank() == 1, np.logical_or),
            pdev.all_reduce((bit, np.int8(bit)), np.subtract),
            pdev.all_reduce(np.array([[1, bit], [0, bit]]), np.matmul).tolist(),
        )

    tree, any_is_one, differences, product = make_device(2).collect(step)[1]
    assert tree == {"huge": 3 << 100, "numpy": 3, "arrays": [3] * 4}
    assert any_is_one is True and product == [[1, 4], [0, 2]]
    assert differences == (-1, -1) and list(map(type, differences)) == [int, np.int8]


def test_a_function_gets_whole_values_of_any_kind(make_device):
    def step():
        rank = pdev.rank()
        return (
            pdev.all_reduce(collections.Counter("ab" + "c" * rank), operator.add),
            pdev.all_reduce([rank] * rank, lambda a, b: sorted(a + b)[-2:]),
            pdev.scan(str(rank), operator.add),
            pdev.reduce((-rank, f"run {rank}"), min),
        )

    counts = {"a": 3, "b": 3, "c": 3}
    assert make_device(3).collect(step) == [
        (counts, [2, 2], "0", (-2, "run 2")),
        (counts, [2, 2], "01", None),
        (counts, [2, 2], "012", None),
    ]


def test_a_function_that_works_in_place_spoils_nothing(make_device):
    def step():
        own = [pdev.rank()]
        prefix, total = pdev.scan(own, operator.iadd), pdev.all_reduce(own, operator.iadd)
        total.append("changed")
        pdev.barrier()
        return own, prefix, total

    total = [0, 1, "changed"]
    assert make_device(2).collect(step) == [([0], [0], total), ([1], [0, 1], total)]


def test_a_function_may_write_to_its_copy_of_a_read_only_array(make_device):
    device = make_device(2)
    assert device.collect(pdev.all_reduce, device.split(np.arange(1, 3)), operator.iadd) == [3, 3]


def test_a_function_runs_in_its_devices_context(make_device):
    def step():
        with decimal.localcontext(prec=50):
            return pdev.all_reduce(decimal.Decimal(10**30 + 1), operator.add)

    assert make_device(2).collect(step) == [2 * 10**30 + 2] * 2


def test_functions_agree_if_their_code_does(make_device):
    def step(second):
        first = lambda a, b: a + b if a not in {"x", "y"} else a  # noqa: E731
        return pdev.all_reduce(1, second if pdev.rank() else first)

    device = make_device(2)
    for other in lambda a, b: a + b if a not in {"x", "z"} else a, operator.add, np.add, "sum":
        with pytest.raises(pdev.MismatchError, match=r"(?s)operator in all_reduce.*<lambda>"):
            device.collect(step, other)

    def renamed(a, b):
        return a + b if a not in {"x", "y"} else a

    assert device.collect(step, renamed) == [2, 2]


def test_each_call_uses_its_own_closure(make_device):
    def step():
        return [pdev.all_reduce(1, lambda a, b, k=k: k * (a + b)) for k in range(3)]

    assert make_device(2).collect(step) == [[0, 2, 4]] * 2


@pytest.mark.parametrize("start", [False, True])
def test_an_operators_exception_is_the_steps_error(make_device, start):
    def step(x, op):
        return pdev.start(pdev.all_reduce, x, op).wait() if start else pdev.all_reduce(x, op)

    device = make_device(3)
    with pytest.raises(ZeroDivisionError, match="operator of all_reduce, <lambda>"):
        device.execute(step, 0, lambda a, b: a // b)
    with pytest.raises(ValueError, match="negative integer powers"):
        device.execute(step, np.full(50_000, -1), np.power)
    with pytest.raises(StopIteration):
        device.execute(pdev.scan, 0, lambda a, b: next(iter(())))
    assert device.collect(step, 1, lambda a, b: a // b) == [1, 1, 1]


@pytest.mark.parametrize("call", [pdev.barrier, pdev.rank, pdev.rng])
def test_an_operator_cannot_depend_on_the_device_that_runs_it(make_device, call):
    with pytest.raises(pdev.FailedPreconditionError, match="inside an operator"):
        make_device(2).execute(pdev.all_reduce, 1, lambda a, b: call())


@pytest.mark.parametrize("kind", ["ParallelTensor", "Variable", "PerDevice"])
def test_an_operator_captures_plain_values_and_no_devices_own(make_device, kind):
    device = make_device(2)
    tensor, variable = device.replicate(np.array(10)), device.variable(np.array(10))
    handle = device.create(lambda: 10)
    read = {
        "ParallelTensor": lambda: int(np.asarray(tensor)),
        "Variable": lambda: int(variable.value),
        "PerDevice": lambda: handle.value,
    }[kind]
    refusal = f"a {kind} cannot be used inside an operator.* Read it beforehand"
    with pytest.raises(pdev.FailedPreconditionError, match=refusal):
        device.execute(pdev.all_reduce, 1, lambda a, b: a + b + read())
    with pytest.raises(pdev.FailedPreconditionError, match=refusal):
        device.map_reduce(len, np.arange(2), op=lambda a, b: a + b + read())
    plain = device.collect(read)[0]
    assert device.collect(pdev.all_reduce, 1, lambda a, b: a + b + plain) == [12, 12]


def test_unfit_operators_are_explained(make_device):
    device = make_device(2)
    for step, explanation in [
        (lambda: pdev.all_reduce(1.0, np.sqrt), "sqrt makes 1 of 1"),
        (lambda: pdev.all_reduce(1.0, np.bitwise_or), "no np.bitwise_or. Pass integers"),
        (lambda: pdev.all_reduce(1.0, "np.add"), "a ufunc, or a function"),
        (lambda: pdev.all_reduce(np.ones(2), sum), "function sum, .* 'sum', .* in quotes"),
        (lambda: pdev.all_reduce(0, np.min), "function a?min, "),
        (lambda: pdev.all_reduce(np.ones(1), max, out=np.ones(1)), "Pass no out"),
        (lambda: pdev.all_reduce(1, lambda a, b: (x for x in ())), "result of op is a generator"),
        (lambda: pdev.reduce_scatter(1, max), "result of op is a scalar"),
    ]:
        with pytest.raises(pdev.InvalidArgumentError, match=explanation):
            device.execute(step)
    with pytest.raises(pdev.MismatchError, match="shape"):
        device.execute(lambda: pdev.all_reduce(np.ones(1 + pdev.rank()), np.subtract))


@pytest.mark.needs("shared_memory", "many_devices")
def test_a_group_folds_once(make_device):
    calls = []
    make_device(40).execute(pdev.all_reduce, 1, lambda a, b: calls.append(1) or a + b)
    assert len(calls) == 39
