"""Every collective against a few lines of plain NumPy, bit for bit, on seeded random cases."""

import functools

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import LARGE, LAYOUTS, assert_same, draw

DTYPES = ["?", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", ">i4", ">f8"]
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "mean": np.add}


def total(xs, op):
    dtype = xs[0].dtype.newbyteorder("=")
    if op == "mean" and dtype.kind in "biu":
        dtype = np.dtype(np.float64)
    elif op == "sum" and dtype.kind == "b":
        dtype = np.dtype(np.int64)
    wide = np.float32 if dtype == np.float16 else dtype
    with np.errstate(all="ignore"):
        result = functools.reduce(UFUNCS[op], [x.astype(wide, copy=False) for x in xs])
        return np.asarray(np.divide(result, len(xs)) if op == "mean" else result).astype(dtype)


def join(xs, axis):
    return np.concatenate(xs, axis, dtype=xs[0].dtype)


def on_root(value, root, xs):
    return [value if i == root else None for i in range(len(xs))]


def all_to_all(xs, split_axis, concat_axis):
    pieces = [np.array_split(x, len(xs), split_axis) for x in xs]
    return [join(column, concat_axis) for column in zip(*pieces, strict=True)]


def permute(xs, pairs):
    ys = [np.zeros_like(x) for x in xs]
    for source, destination in pairs:
        ys[destination] = xs[source]
    return ys


ORACLES = {
    "all_reduce": lambda xs, op: [total(xs, op)] * len(xs),
    "reduce": lambda xs, op, root: on_root(total(xs, op), root, xs),
    "scan": lambda xs, op: [total(xs[: i + 1], op) for i in range(len(xs))],
    "reduce_scatter": lambda xs, op, axis: np.array_split(total(xs, op), len(xs), axis),
    "broadcast": lambda xs, root: [xs[root]] * len(xs),
    "scatter": lambda xs, root, axis: np.array_split(xs[root], len(xs), axis),
    "all_gather": lambda xs, axis: [join(xs, axis)] * len(xs),
    "gather": lambda xs, root, axis: on_root(join(xs, axis), root, xs),
    "all_to_all": all_to_all,
    "permute": permute,
    "shift": lambda xs, offset: [xs[(i - offset) % len(xs)] for i in range(len(xs))],
}
RAGGED = {"broadcast", "scatter", "all_gather", "gather", "all_to_all", "permute", "shift"}


def random_case(name, count, seed, large):
    """The options and every member's input. Host and devices each draw it from the seed."""
    rng = np.random.default_rng(seed)
    code = ORACLES[name].__code__
    wanted = code.co_varnames[1 : code.co_argcount]
    dtype = np.dtype(rng.choice(["i8", "f4", "f8", "c16", ">f8"] if large else DTYPES))
    ndim = rng.integers(any("axis" in option for option in wanted), 4)
    shape = rng.choice([0, 1, 2, 3, 7, 19], ndim, p=[0.05, 0.15, 0.2, 0.2, 0.2, 0.2])
    if large:
        shape = rng.permutation([3, LARGE * 8 // dtype.itemsize // 3])
    ndim = max(len(shape), 1)
    axis, split_axis = rng.integers(-ndim, ndim, 2).tolist()
    pairs = list(zip(rng.permutation(count), rng.permutation(count), strict=True))
    options = {
        "op": str(rng.choice(list(UFUNCS))),
        "root": rng.integers(count),
        "axis": axis,
        "concat_axis": axis,
        "split_axis": split_axis,
        "pairs": pairs[: rng.integers(count + 1)],
        "offset": rng.integers(-9, 9),
    }
    xs = []
    for _ in range(count):
        own = shape.copy()
        if name in RAGGED and len(shape):
            own[axis] += rng.integers(0 if large else -own[axis], 3)
        xs.append(LAYOUTS[rng.choice(list(LAYOUTS))](draw(rng, tuple(own), dtype)))
    return {option: options[option] for option in wanted}, xs


def check_cases(device, ranks, seeds, large=False):
    def run(name, seed):
        if pdev.rank() not in ranks:
            return None
        options, xs = random_case(name, len(ranks), seed, large)
        x = xs[pdev.rank(ranks)]
        result = getattr(pdev, name)(x, over=ranks, **options)
        x[...] = 0  # which no result may notice
        assert result is None or not result.flags.writeable
        return result

    for name, oracle in ORACLES.items():
        for seed in seeds:
            options, xs = random_case(name, len(ranks), seed, large)
            results = device.collect(run, name, seed)
            context = f"{name}({options}) on {xs[0].dtype}, seed {seed}"
            assert_same([results[rank] for rank in ranks], oracle(xs, **options), context)


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_collectives_equal_plain_numpy(make_device, count):
    check_cases(make_device(count), list(range(count)), range(100 * count, 100 * count + 25))


def test_a_group_counts_in_its_own_order(make_device):
    check_cases(make_device(4), [3, 0, 2], range(15))


@pytest.mark.slow
def test_large_arrays_give_the_same_bits(make_device):
    check_cases(make_device(3), [0, 1, 2], range(2), large=True)


@pytest.mark.parametrize("length", [67, LARGE // 4, LARGE * 3 // 2], ids=["small", "mid", "large"])
def test_every_operator_and_dtype_folds_in_group_order(make_device, length):
    device = make_device(3)
    rng = np.random.default_rng(0)
    for dtype in DTYPES:
        xs = [draw(rng, (length * 4 // np.dtype(dtype).itemsize,), dtype) for _ in range(3)]
        results = device.collect(
            lambda x: [pdev.all_reduce(x, op) for op in UFUNCS], device.pack(xs)
        )
        assert_same(results, [[total(xs, op) for op in UFUNCS]] * 3, dtype)


def test_a_scan_ends_with_the_bits_of_all_reduce_in_any_layout(make_device):
    def run(x, layout):
        x = LAYOUTS[layout](x)
        return pdev.scan(x, "prod"), pdev.all_reduce(x, "prod")

    device = make_device(2)
    rng = np.random.default_rng(0)
    for layout in LAYOUTS:
        xs = device.pack(list(draw(rng, (2, 67), "c8")))
        assert_same(*device.collect(run, xs, layout)[-1], layout)


def test_the_comparison_notices_a_sum_in_another_order():
    xs = list(draw(np.random.default_rng(0), (3, 67), "f8"))
    with pytest.raises(AssertionError):
        assert_same(total(xs[::-1], "sum"), total(xs, "sum"))


def test_all_to_all_cuts_by_each_senders_counts(make_device):
    device = make_device(4)
    rng = np.random.default_rng(0)
    for axis in [0, 1, -1] * 5:
        counts = rng.integers(0, 4, (4, 4))
        xs = [np.moveaxis(draw(rng, (row.sum(), 2), "f4"), 0, axis) for row in counts]
        results = device.collect(
            lambda x, row, a: pdev.all_to_all(x, split_axis=a, concat_axis=a, counts=row),
            device.pack(xs),
            device.pack(list(counts)),
            axis,
        )
        sent = [np.split(x, row.cumsum()[:-1], axis) for x, row in zip(xs, counts, strict=True)]
        assert_same(results, [join(column, axis) for column in zip(*sent, strict=True)])


def test_a_weighted_mean_equals_numpys_average(make_device):
    device = make_device(4)
    rng = np.random.default_rng(0)
    for length in [0, 1, 9, LARGE]:
        for scale in [1e-300, 1, 1e300]:
            xs, weights = rng.random((4, length)), rng.permutation([0, 1, 2.5, 7])
            results = device.collect(
                lambda x, w: pdev.all_reduce(x, "mean", weight=w),
                device.pack(list(xs)),
                device.pack(list(weights * scale)),
            )
            np.testing.assert_allclose(results, [weights @ xs / weights.sum()] * 4, rtol=1e-14)
