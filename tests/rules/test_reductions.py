import functools
import math

import numpy as np
import pytest

from device_thread.errors import InvalidArgumentError
from parallel_device.rules import arrays
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.reductions import AllReduce, Reduce, ReduceScatter, Scan
from parallel_device.rules.rule import check
from tests.rules.offers import alike, are_private, bits, cases, offers_of, run, some_array

UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
every_op = pytest.mark.parametrize("op", [*UFUNCS, "mean"])


def total(op, xs):
    if op == "mean":
        return total("sum", [x * 1.0 for x in xs]) / len(xs)
    if op == "sum" and xs[0].dtype == bool:
        xs = [x.astype(np.int64) for x in xs]
    return functools.reduce(UFUNCS[op], xs)


@every_op
def test_all_reduce_gives_everybody_the_fold(op):
    for rng, n in cases():
        xs, _ = alike(rng, n)
        ys = run(AllReduce(op), xs)
        assert bits(ys) == bits([total(op, xs)] * n) and are_private(ys, xs)


@every_op
def test_reduce_gives_only_the_root_the_fold(op):
    for rng, n in cases():
        (xs, _), root = alike(rng, n), rng.integers(n)
        expected = [total(op, xs) if i == root else None for i in range(n)]
        assert bits(run(Reduce(op, root), xs)) == bits(expected)


@every_op
def test_reduce_scatter_splits_the_fold(op):
    for rng, n in cases():
        xs, axis = alike(rng, n)
        ys = run(ReduceScatter(op, axis), xs)
        assert bits(ys) == bits(np.array_split(total(op, xs), n, axis)) and are_private(ys, xs)


@every_op
def test_scan_gives_each_member_the_fold_so_far(op):
    for rng, n in cases():
        xs, _ = alike(rng, n)
        ys = run(Scan(op), xs)
        assert bits(ys) == bits(total(op, xs[: i + 1]) for i in range(n)) and are_private(ys, xs)


@pytest.mark.parametrize("op", ["sum", "mean"])
@pytest.mark.parametrize("nbytes", [arrays.ALIGNED_BYTES, arrays.SOLO_BYTES // 3])
def test_size_changes_no_bits(op, nbytes):
    rng = np.random.default_rng(0)
    xs = [some_array(rng, nbytes // 8 + 1) for _ in range(3)]
    assert np.array_equal(run(AllReduce(op), xs)[0], total(op, xs))
    assert np.array_equal(run(AllReduce(op), [[x] for x in xs])[0][0], total(op, xs))


@pytest.mark.parametrize(
    ("op", "xs", "prefixes"),
    [
        ("sum", [2**63, 2**63, 1], [2**63, 2**64, 2**64 + 1]),
        ("sum", [True, True], [1, 2]),
        ("sum", [1e16, 1.0, -1e16], [1e16, 1e16, 0.0]),
        ("prod", [2, 1.5, 1j], [2 + 0j, 3 + 0j, 3j]),
        ("max", [False, True], [False, True]),
        ("mean", [1, 2**70], [1.0, 2.0**69]),
    ],
)
def test_python_scalars_fold_from_the_left_and_never_wrap(op, xs, prefixes):
    assert repr(run(Scan(op), xs)) == repr(prefixes)
    assert repr(run(AllReduce(op), xs)) == repr(prefixes[-1:] * len(xs))


def test_a_weighted_mean_is_the_weighted_sum_over_the_weights():
    for rng, n in cases():
        (xs, _), weights = alike(rng, n, "float64"), rng.uniform(0.1, 9, n).tolist()
        weighted = total("sum", [x * weight for x, weight in zip(xs, weights, strict=True)])
        assert bits(run(AllReduce("mean"), xs, weights)) == bits(
            [weighted / math.fsum(weights)] * n
        )


def test_weight_zero_drops_a_member_and_huge_weights_do_not_overflow():
    assert run(AllReduce("mean"), [math.nan, 2.0, 4.0], [0.0, 1e308, 1e308]) == [3.0] * 3


def test_weights_are_given_by_all_and_are_not_all_zero():
    with pytest.raises(DisagreementError) as raised:
        check(offers_of(AllReduce("mean"), [1, 2], [None, 1.0]))
    assert (raised.value.what, raised.value.sides) == ("weight", ["no weight", "a weight"])
    with pytest.raises(InvalidArgumentError, match="weight is 0 on every device"):
        check(offers_of(AllReduce("mean"), [1, 2], [0.0, 0.0]))


@pytest.mark.parametrize(
    "rule", [AllReduce("sum"), Reduce("sum", 0), Scan("sum"), ReduceScatter("sum", 0)]
)
def test_shapes_are_never_broadcast(rule):
    with pytest.raises(DisagreementError) as raised:
        check(offers_of(rule, [np.ones(4), np.ones(1)]))
    assert (raised.value.what, raised.value.sides) == ("shape", ["float64[4]", "float64[1]"])


def test_reduce_scatter_needs_its_axis():
    with pytest.raises(InvalidArgumentError, match="x is a scalar, which has no axis=0"):
        check(offers_of(ReduceScatter("sum", 0), [1, 2]))
