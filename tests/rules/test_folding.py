import functools

import numpy as np
import pytest

from parallel_device.rules import arrays
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.folding import RunningTotal, fold_for
from parallel_device.rules.leaves import UnfitLeafError
from tests.rules.offers import alike, bits, cases, some_array


def running(op, values):
    total = RunningTotal(op)
    for value in values:
        total.add(value)
    return total.result()


@pytest.mark.parametrize(
    ("op", "given", "result"),
    [
        ("sum", "bool", "int64"),
        ("max", "bool", "bool"),
        ("sum", "int8", "int8"),
        ("mean", "int8", "float64"),
        ("mean", "float16", "float16"),
        ("sum", ">f4", "float32"),
        ("min", "M8[s]", "M8[s]"),
    ],
)
def test_the_dtype_of_a_result(op, given, result):
    fold = fold_for(op, np.dtype(given))
    assert fold.whole([np.zeros(2, given)] * 2).dtype == fold.dtype == result


@pytest.mark.parametrize(("op", "dtype"), [("max", "U1"), ("sum", "M8[s]"), ("prod", "m8[s]")])
def test_some_dtypes_have_no_fold(op, dtype):
    with pytest.raises(UnfitLeafError, match=f"which has no {op}"):
        fold_for(op, np.dtype(dtype))


def test_float16_is_added_in_float32_and_rounded_once():
    values = [np.array([x], "float16") for x in (2048, 1, 1)]
    assert fold_for("sum", values[0].dtype).whole(values) == [2050]


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
def test_every_way_to_fold_gives_the_same_bits(op):
    for rng, n in cases():
        xs, _ = alike(rng, n, rng.choice(["bool", "int8", "float16", "float64"]))
        fold = fold_for(op, xs[0].dtype)
        out = np.empty(xs[0].shape, fold.dtype)
        fold.into(out, xs, None)
        assert bits([out, fold.prefixes(xs)[-1], running(op, xs)]) == bits([fold.whole(xs)] * 3)


@pytest.mark.parametrize("target", range(3))
def test_slices_may_be_folded_into_any_of_the_values(target, monkeypatch):
    monkeypatch.setattr(arrays, "SOLO_BYTES", 0)
    rng, jobs = np.random.default_rng(0), []
    xs, other = [some_array(rng, 500) for _ in range(3)], np.empty(500)
    expected = functools.reduce(np.add, xs)
    fold_for("sum", other.dtype).in_slices([xs[target], other], xs, None, jobs)
    for job in reversed(jobs):
        job()
    assert len(jobs) > 1 and bits([xs[target], other]) == bits([expected] * 2)


@pytest.mark.parametrize(
    ("values", "total"),
    [([2**64, 1], 2**64 + 1), ([1, 2, 0.5], 3.5), ([1, np.float32(2)], np.float32(3))],
)
def test_a_running_total_promotes_as_values_come(values, total):
    assert repr(running("sum", values)) == repr(total)


@pytest.mark.parametrize("values", [[np.ones(2), np.ones(1)], [100, 100, np.int8(1)]])
def test_a_running_total_refuses_what_does_not_fit(values):
    with pytest.raises(DisagreementError):
        running("sum", values)
