"""What collectives promise beyond plain arrays: trees, scalars, groups, weights and `out=`."""

import collections
import itertools

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import LARGE, LAYOUTS, assert_mentions, assert_same, draw

Pair = collections.namedtuple("Pair", "left right")
SIZES = pytest.mark.parametrize("length", [6, 2 * LARGE], ids=["small", "large"])


def on_each(device, call, values, *args, **options):
    """The results of a collective when device i passes `values[i]`, exactly as it is."""
    return device.collect(lambda: call(values[pdev.rank()], *args, **options))


def test_python_scalars_promote_and_come_back_as_python_scalars(make_device):
    device = make_device(2)
    for values, op, expected in [
        ((7, 9), "prod", 63),
        ((-1.5, 3.5), "sum", 2.0),
        ((0, 0.5), "sum", 0.5),
        ((1, 2), "mean", 1.5),
        ((True, True), "sum", 2),
        ((True, False), "max", True),
        ((True, 2), "min", 1),
        ((1j, 2), "prod", 2j),
        ((2**63, 2**63), "sum", 2**64),
    ]:
        assert_same(on_each(device, pdev.all_reduce, values, op), [expected] * 2, op)
    assert_same(on_each(device, pdev.scan, (1, 2), "mean"), [1.0, 1.5])
    assert_same(on_each(device, pdev.reduce, (1, 2), root=1), [None, 3])
    assert_same(on_each(device, pdev.shift, (1, 2.5)), [2.5, 1.0])
    assert_same(on_each(device, pdev.permute, (1.5, 2.5), [(0, 1)]), [0.0, 1.5])
    assert_same(on_each(device, pdev.broadcast, (object, "text"), root=1), ["text"] * 2)


def test_a_python_scalar_takes_the_dtype_of_a_numpy_scalar_beside_it(make_device):
    device = make_device(2)
    assert_same(on_each(device, pdev.all_reduce, (np.float32(1.5), 0)), [np.float32(1.5), 1.5])
    assert_same(on_each(device, pdev.all_reduce, (np.inf, np.half(2)), "min"), [2.0, np.half(2)])


def test_a_python_scalar_that_the_dtype_cannot_hold_is_a_mismatch(make_device):
    device = make_device(2)
    for values in [
        (np.int8(1), 300),
        (np.uint8(1), -1),
        (np.int64(1), 0.5),
        (np.float16(1), 100_000),
        (np.float32(1), -1e300),
        (np.float64(1), 10**400),
        (np.complex64(1), 1e300j),
    ]:
        with pytest.raises(pdev.MismatchError, match="dtype"):
            on_each(device, pdev.all_reduce, values)


def test_gathering_stacks_scalars(make_device):
    device = make_device(2)
    for values in [(1, 2), (0, 0.5), (True, False), ("a", "bcd"), (np.int8(1), np.int8(2))]:
        assert_same(on_each(device, pdev.all_gather, values), [np.array(values)] * 2)
        assert_same(on_each(device, pdev.gather, values, root=1), [None, np.array(values)])


def test_reductions_give_numpys_numbers(make_device):
    device = make_device(3)
    for values, dtype, op, expected in [
        ((100, 100, 100), "i1", "sum", np.int8(44)),
        ((True, False, True), "?", "sum", np.int64(2)),
        ((127, 127, 127), "i1", "mean", np.float64(127)),
        ((2048, 1, 1), "f2", "sum", np.float16(2050)),
        ((60000, 60000, 60000), "f2", "mean", np.float16(60000)),
        ((1e16, 1, -1e16), "f8", "sum", np.float64(0)),
        ((1, 2, 3), "m8[s]", "sum", np.timedelta64(6, "s")),
    ]:
        xs = list(np.array(values, dtype)[:, None])
        assert_same(on_each(device, pdev.all_reduce, xs, op), [np.array([expected])] * 3, dtype)


def test_nan_propagates_through_min_and_max_whichever_device_has_it(make_device):
    device = make_device(3)
    xs = np.where(np.eye(3), np.nan, 1.0)
    for op, values in itertools.product(["min", "max"], [list(xs), *xs.tolist()]):
        assert np.isnan(on_each(device, pdev.all_reduce, values, op)).all()


@SIZES
def test_reductions_ignore_errstate(make_device, length):
    def overflow():
        with np.errstate(all="raise"):
            return pdev.all_reduce(np.full(length, 1e308)), pdev.all_reduce(1e308)

    assert_same(make_device(2).collect(overflow), [(np.full(length, np.inf), np.inf)] * 2)


def test_every_collective_takes_trees(make_device):
    def tree(leaf):
        return {"z": [leaf, None], "a": Pair(leaf, ())}

    def run(name, options):
        x = np.arange(4.0) + pdev.rank()
        return getattr(pdev, name)(tree(x), **options), getattr(pdev, name)(x, **options)

    device = make_device(3)
    names = "all_reduce reduce scan reduce_scatter broadcast scatter all_gather gather all_to_all"
    calls = {name: {} for name in names.split()} | {"shift": {}, "permute": {"pairs": [(0, 2)]}}
    for name, options in calls.items():
        for of_tree, of_leaf in device.collect(run, name, options):
            assert_same(of_tree, None if of_leaf is None else tree(of_leaf), name)
    for empty in [None, (), {}]:
        assert on_each(device, pdev.all_reduce, [empty] * 3) == [empty] * 3


def test_dicts_match_by_key_and_keep_their_own_order(make_device):
    results = on_each(make_device(2), pdev.all_reduce, [{"a": 1, "b": 10}, {"b": 20, "a": 2}])
    assert_same(results, [{"a": 3, "b": 30}, {"b": 30, "a": 3}])


def test_mesh_axes_pick_row_major_groups(make_device):
    def groups():
        overs = ["dp", "tp", ("dp", "tp"), ("tp", "dp")]
        return [pdev.all_gather(pdev.rank(), over=over).tolist() for over in overs]

    device = make_device({"dp": 2, "tp": 3})
    assert device.collect(groups)[4] == [[1, 4], [3, 4, 5], [0, 1, 2, 3, 4, 5], [0, 3, 1, 4, 2, 5]]
    roots = device.collect(lambda: pdev.broadcast(pdev.rank(), root=1, over="tp"))
    assert roots == [1, 1, 1, 4, 4, 4]


def test_a_group_is_its_ordered_ranks_however_spelled(make_device):
    overs = ["tp", [0, 1], range(2, 4), ("tp",)]
    device = make_device({"dp": 2, "tp": 2})
    sums = device.collect(lambda: pdev.all_reduce(pdev.rank(), over=overs[pdev.rank()]))
    assert sums == [1, 1, 5, 5]


def test_groups_make_their_calls_independently(make_device):
    def run():
        for _ in range(1 + 3 * pdev.rank("dp")):
            pdev.barrier(over="tp")
        return pdev.barrier(), pdev.all_reduce(1)

    assert make_device({"dp": 2, "tp": 2}).collect(run) == [(None, 4)] * 4


@pytest.mark.needs("shared_memory")
def test_nobody_leaves_a_barrier_before_everybody_has_arrived(make_device):
    arrived = []

    def run():
        arrived.append(pdev.rank())
        pdev.barrier()
        return len(arrived)

    assert make_device(5).collect(run) == [5] * 5


def test_the_weighted_mean_of_uneven_shards_is_the_mean_of_all(make_device):
    def mean(x):
        return pdev.all_reduce(x.mean() if len(x) else np.nan, "mean", weight=len(x))

    device = make_device(3)
    shards = device.pack([np.array([1.0]), np.array([2.0, 4.0, 9.0]), np.array([])])
    assert device.collect(mean, shards) == [4.0] * 3


@SIZES
def test_weight_zero_drops_a_device_and_its_nans(make_device, length):
    def mean(dropped):
        x = np.full(length, np.nan if pdev.rank() == dropped else 3, np.float32)
        return pdev.all_reduce(x, "mean", weight=pdev.rank() != dropped, out=x)

    device = make_device(3)
    for dropped in range(3):
        assert_same(device.collect(mean, dropped), [np.full(length, 3, np.float32)] * 3)


def test_writing_to_a_result_says_what_to_do(make_device):
    def write():
        pdev.all_reduce(np.ones(3))[0] = 1

    with pytest.raises(ValueError, match="read-only") as caught:
        make_device(2).execute(write)
    assert "copy" in "".join(caught.value.__notes__)


@SIZES
def test_out_may_be_x_or_overlap_it_or_be_given_by_only_some(make_device, length):
    def run(original, kinds):
        room = np.append(original, 0.0)
        x = room[:-1]
        out = {
            "none": None,
            "x": x,
            "fresh": np.empty(length),
            "strided": np.empty((length, 2))[:, 0],
            "shifted": room[1:],
            "reversed": x[::-1],
        }[kinds[pdev.rank()]]
        result = pdev.all_reduce(x, "mean", out=out)
        assert not result.flags.writeable if out is None else result is out
        return result

    device = make_device(3)
    xs = draw(np.random.default_rng(0), (3, length), "f8")
    expected = [(xs[0] + xs[1] + xs[2]) / 3] * 3
    for kind in ["x", "fresh", "strided", "shifted", "reversed"]:
        for kinds in {(kind,) * 3, *itertools.permutations([kind, "none", "none"])}:
            assert_same(device.collect(run, device.pack(list(xs)), kinds), expected, kinds)


@SIZES
def test_out_works_in_any_layout(make_device, length):
    def run(x, layouts):
        x = LAYOUTS[layouts[pdev.rank()]](x)
        pdev.all_reduce(x, out=x)
        return x

    device = make_device(2)
    xs = draw(np.random.default_rng(0), (2, length // 2, 2), "f8")
    for layouts in itertools.combinations_with_replacement(LAYOUTS, 2):
        results = device.collect(run, device.pack(list(xs)), layouts)
        assert_same(results, [xs[0] + xs[1]] * 2, layouts)


@SIZES
def test_one_leaf_of_out_may_be_another_leaf_of_x(make_device, length):
    def swap():
        a, b = np.tile([1.0, 10.0], (length, 1)).T  # interleaved, with no element in common
        pdev.all_reduce({"a": a, "b": b}, out={"b": a, "a": b})
        return a, b

    assert_same(make_device(3).collect(swap), [(np.full(length, 30.0), np.full(length, 3.0))] * 3)


@SIZES
def test_leaves_of_out_that_share_memory_are_refused(make_device, length):
    def tied():
        weights = np.ones(length)
        x = {"embed": weights, "hidden": np.ones(2), "unembed": weights[::-1]}
        pdev.all_reduce(x, out=x)

    with pytest.raises(pdev.InvalidArgumentError) as caught:
        make_device(3).execute(tied)
    assert_mentions(caught.value, 'out["embed"] and out["unembed"] share memory')


@SIZES
@pytest.mark.needs("shared_memory")
@pytest.mark.parametrize("owned", [True, False], ids=["array", "foreign-buffer"])
@pytest.mark.parametrize("step", [1, -1], ids=["same", "reversed"])
def test_out_may_be_memory_that_a_sibling_passes_as_x(make_device, length, step, owned):
    def run():
        x, out = rows[pdev.rank()], rows[pdev.rank() - 1][::step]
        return pdev.all_reduce(x, out=out).copy()

    xs = draw(np.random.default_rng(0), (3, length), "f8")
    rows = [x.copy() if owned else np.frombuffer(bytearray(x.tobytes())) for x in xs]
    assert_same(make_device(3).collect(run), [xs[0] + xs[1] + xs[2]] * 3)


@pytest.mark.parametrize("back", [0, 1], ids=["own", "sibling"])
def test_out_may_be_a_second_memory_map_of_a_file_of_x(make_device, tmp_path, back):
    def run():
        x = np.load(tmp_path / f"{pdev.rank()}.npy", mmap_mode="r")
        out = np.load(tmp_path / f"{(pdev.rank() - back) % 3}.npy", mmap_mode="r+")
        return np.array(pdev.all_reduce(x, out=out))

    for rank in range(3):
        np.save(tmp_path / f"{rank}.npy", np.full(2 * LARGE, 10.0**rank))
    assert_same(make_device(3).collect(run), [np.full(2 * LARGE, 111.0)] * 3)


@SIZES
@pytest.mark.needs("shared_memory")
def test_devices_may_give_one_buffer_or_interleaved_parts_of_one(make_device, length):
    xs = draw(np.random.default_rng(0), (3, length), "f8")
    device, one, columns = make_device(3), np.empty(length), np.empty((length, 3))
    device.collect(lambda: pdev.all_reduce(xs[pdev.rank()], out=one[:]))
    device.collect(lambda: pdev.all_reduce(xs[pdev.rank()], out=columns[:, pdev.rank()]))
    assert_same([one, *columns.T], [xs[0] + xs[1] + xs[2]] * 4)


@SIZES
@pytest.mark.needs("shared_memory")
def test_buffers_of_two_devices_that_partly_overlap_are_refused(make_device, length):
    room = np.zeros(length + 1)
    outs = [room[:-1], np.empty(length), room[1:]]
    with pytest.raises(pdev.InvalidArgumentError) as caught:
        make_device(3).execute(lambda: pdev.all_reduce(np.ones(length), out=outs[pdev.rank()]))
    assert_mentions(caught.value, "out of the group's member 0 and out of member 2 share memory")
    assert not room.any()


def test_assert_replicated_accepts_equal_values_and_nans(make_device):
    tree = {"w": np.array([1.0, np.nan]), "loss": np.nan, "name": "adam", "empty": np.zeros((0, 2))}
    assert make_device(3).collect(pdev.assert_replicated, tree) == [None] * 3


def test_assert_replicated_names_the_device_leaf_and_element(make_device):
    def drift():
        w = np.ones((2, 3))
        if pdev.rank() == 2:
            w[1, 2] = np.nextafter(1, 2)
        pdev.assert_replicated({"b": 0, "w": w})

    with pytest.raises(pdev.MismatchError, match=r"CPU:2 +1.0000000000000002") as caught:
        make_device(4).execute(drift)
    assert_mentions(caught.value, 'x["w"]', "[1, 2]")


def test_assert_replicated_compares_python_scalars_exactly(make_device):
    device = make_device(2)
    for values in [(b"key", b"key\0"), (2**70, 2**70 + 1), (0.1 + 0.2, 0.3)]:
        with pytest.raises(pdev.MismatchError, match="value"):
            on_each(device, pdev.assert_replicated, values)


@pytest.mark.needs("shared_memory")  # in a pickle, NumPy itself makes long long a long
def test_equal_dtypes_are_not_swapped_for_those_of_an_earlier_call(make_device):
    device = make_device(2)
    for codes in "q", "l", "qqqqq", "lllll", "qqqqllll":
        tree = [np.ones(2, code) for code in codes]
        totals = device.collect(
            lambda tree=tree: [pdev.all_reduce(tree[0]), *pdev.all_reduce(tree)]
        )
        assert "".join(total.dtype.char for total in totals[0]) == codes[0] + codes
