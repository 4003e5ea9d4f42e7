"""Bad input gets an error that names the argument and the values, and the device goes on."""

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import assert_mentions

X = np.ones(4)
OBJECTS = np.array([{}, {}])
MASKED = np.ma.array([1, 2], mask=[0, 1])


def assert_refused(device, kind, phrases, fn, *args):
    __tracebackhide__ = True
    with pytest.raises(kind) as caught:
        fn(*args)
    assert_mentions(caught.value, *phrases)
    assert device.collect(pdev.all_reduce, 1) == [len(device)] * len(device)


def ragged():
    return np.ones(pdev.rank() + 1)


def test_bad_arguments_in_device_code(make_device):
    device = make_device(2)
    for fn, *phrases in [
        (lambda: pdev.all_reduce(X, "avg"), "op", "'avg'", "'mean'"),
        (lambda: pdev.scan(X, None), "op", "None", "'sum'"),
        (lambda: pdev.all_reduce({"a": OBJECTS}), 'x["a"]', "object array"),
        (lambda: pdev.all_gather([X, MASKED]), "x[1]", "masked"),
        (lambda: pdev.send(OBJECTS, 0), "x", "object array"),
        (lambda: pdev.scatter({1, 2}), "x", "set"),
        (lambda: pdev.all_reduce({"a": "text"}), 'x["a"]', "sum"),
        (lambda: pdev.all_gather(2**70), "x", "64 bits"),
        (lambda: pdev.broadcast(X, root=2), "root=2", "0 to 1"),
        (lambda: pdev.reduce(X, root=-1), "root=-1"),
        (lambda: pdev.gather(X, root=0.0), "root", "0.0"),
        (lambda: pdev.scatter(X, axis=1), "axis=1", "float64[4]"),
        (lambda: pdev.scatter([1, 2]), "x[0]", "np.asarray"),
        (lambda: pdev.reduce_scatter(X, axis=-2), "axis=-2", "float64[4]"),
        (lambda: pdev.all_gather(X, axis=None), "axis", "None"),
        (lambda: pdev.all_gather(ragged(), axis=1), "no axis=1", "-1 to 0"),
        (lambda: pdev.all_to_all(X, split_axis=3), "split_axis=3"),
        (lambda: pdev.all_to_all(ragged(), concat_axis=3), "no concat_axis=3"),
        (lambda: pdev.all_to_all(X, counts=[4]), "counts", "2 lengths", "[4]"),
        (lambda: pdev.all_to_all(X, counts=[1, 2]), "counts=[1, 2]", "length 4"),
        (lambda: pdev.all_to_all(X, counts=[5, -1]), "counts", "-1"),
        (lambda: pdev.all_to_all(X, counts=[1.5, 2.5]), "counts", "1.5"),
        (lambda: pdev.permute(X, [0, 1]), "pairs", "[0, 1]"),
        (lambda: pdev.permute(X, [(0, 2)]), "pairs", "destination=2"),
        (lambda: pdev.permute(X, [(0, 1), (1, 1)]), "pairs", "destination 1 twice"),
        (lambda: pdev.permute(X, [(0, 0), (0, 1)]), "pairs", "source 0 twice"),
        (lambda: pdev.shift(X, 0.5), "offset", "0.5"),
        (lambda: pdev.send(X, 2), "to=2"),
        (lambda: pdev.recv(-1), "source=-1"),
        (lambda: pdev.recv(tag=1.5), "tag", "1.5"),
        (lambda: pdev.barrier(label=3), "label", "3"),
        (lambda: pdev.barrier(over="dp"), "over='dp'", "{'device': 2}"),
        (lambda: pdev.barrier(over=[0, 2]), "over=[0, 2]"),
        (lambda: pdev.barrier(over=[0, 0]), "over=[0, 0]"),
        (lambda: pdev.barrier(over=[0]), "over=[0]", "rank 1"),
        (lambda: pdev.rank(over=0), "over", "not 0"),
        (lambda: pdev.rng(same_over="dp"), "same_over='dp'"),
        (lambda: pdev.rng(same_over=[0]), "same_over=[0]", "rank 1"),
        (lambda: pdev.sleep(-1), "seconds", "-1"),
        (lambda: pdev.all_reduce(X, weight=1), "weight", "'sum'"),
        (lambda: pdev.all_reduce(X, "mean", weight=-1), "weight", "-1"),
        (lambda: pdev.all_reduce(X, "mean", weight=np.nan), "weight", "nan"),
        (lambda: pdev.all_reduce(X, "mean", weight=X), "weight", "one number"),
        (lambda: pdev.all_reduce(X, "mean", weight=0), "weight is 0 on every device"),
        (lambda: pdev.all_reduce(X, out=np.ones(3)), "out", "float64[3]", "float64[4]"),
        (lambda: pdev.all_reduce(X, out=np.ones(4, "f4")), "out", "float32[4]", "float64[4]"),
        (lambda: pdev.all_reduce(X, out=pdev.all_reduce(X)), "out", "writable"),
        (lambda: pdev.all_reduce({"a": X}, out=np.ones(4)), "out", "{'a': *}"),
    ]:
        assert_refused(device, pdev.InvalidArgumentError, phrases, device.execute, fn)


def test_devices_that_disagree_each_have_their_side_listed(make_device):
    def either(first, second):
        return second if pdev.rank() else first

    def opposite_orders():
        for label in either(["weights", "bias"], ["bias", "weights"]):
            pdev.all_reduce(X, label=label)

    device = make_device(2)
    grid = np.ones((2, 2))
    for fn, *phrases in [
        (lambda: pdev.all_reduce({"b": either(X, X[:1])}), 'x["b"]', "float64[4]", "float64[1]"),
        (lambda: pdev.all_reduce(either(X, 1.0)), "shape", "float64[4]"),
        (lambda: pdev.all_reduce(X.astype(either("i4", "f4"))), "int32[4]", "float32[4]"),
        (lambda: pdev.all_reduce(X, either("sum", "max")), "'sum'", "'max'"),
        (lambda: pdev.all_reduce({either("a", "b"): X}), "{'a': *}", "{'b': *}"),
        (lambda: pdev.all_gather(either([1, 2], [3])), "np.asarray"),
        (lambda: pdev.all_reduce(X, "mean", weight=either(1, None)), "no weight"),
        (opposite_orders, "'weights'", "'bias'"),
        (lambda: either(pdev.scan, pdev.all_reduce)(X), "scan(", "all_reduce("),
        (lambda: pdev.broadcast(X, root=pdev.rank()), "root=0", "root=1"),
        (lambda: pdev.all_gather(grid, axis=pdev.rank()), "axis=0", "axis=1"),
        (lambda: pdev.all_gather(either(grid, grid[:, :1])), "float64[2, 2]", "float64[2, 1]"),
        (lambda: pdev.all_gather(either(X, grid), axis=1), "float64[4]", "float64[2, 2]"),
        (lambda: pdev.shift(X, either(1, 2)), "offset=1", "offset=2"),
        (lambda: pdev.shift(either(X, grid)), "float64[4]", "float64[2, 2]"),
        (lambda: pdev.permute(X, either([(0, 1)], [(1, 0)])), "(0, 1)", "(1, 0)"),
        (lambda: pdev.all_to_all(grid, concat_axis=1, counts=either([2, 0], None)), "[2, 0]"),
    ]:
        assert_refused(device, pdev.MismatchError, ["CPU:0", "CPU:1", *phrases], device.execute, fn)


def test_bad_arguments_on_the_host(make_device):
    device = make_device(2)
    uneven = device.split(np.ones((3, 2)))
    for fn, *phrases in [
        (lambda: device.pack([1]), "values", "1 value", "2 device"),
        (lambda: device.pack([]), "values", "0 value"),
        (lambda: device.pack(X), "values", "split"),
        (lambda: device.pack([np.int32(1), np.float32(1)]), "int32", "float32"),
        (lambda: device.pack([{"a": 1}, {"b": 1}]), "{'a': *}", "{'b': *}"),
        (lambda: device.pack([X, MASKED]), "values[1]", "masked"),
        (lambda: device.split(X, 1), "axis=1", "float64[4]"),
        (lambda: device.split(X, "rows"), "axis", "'rows'"),
        (lambda: device.split([1, 2, 3]), "np.asarray"),
        (lambda: device.split({"a": OBJECTS}), 'x["a"]', "object array"),
        (lambda: device.split(X, over="dp"), "over='dp'", "{'device': 2}"),
        (lambda: device.split(X, over=[0]), "over=[0]", "1 of 2"),
        (lambda: device.replicate(MASKED), "masked"),
        (lambda: device.replicate(uneven), "already a tensor"),
        (lambda: device.unpack([uneven, X]), "x[1]", "not a ParallelTensor"),
        (lambda: device.concatenate(uneven, 2), "no axis=2", "-2 to 1"),
        (lambda: device.concatenate(uneven, 1), "float64[2, 2]", "float64[1, 2]"),
        (lambda: device.execute(3), "fn", "3"),
        (lambda: device.execute(len, {"a": OBJECTS}), 'args[0]["a"]', "object array"),
        (lambda: device.execute(dict, kwargs={"m": MASKED}), 'kwargs["m"]', "masked"),
        (lambda: device.execute(dict, kwargs=[1]), "kwargs", "[1]"),
        (lambda: device.execute(dict, step_id=-1), "step_id", "-1"),
        (lambda: device.execute(lambda: {"a": OBJECTS}), 'result["a"]', "collect"),
    ]:
        assert_refused(device, pdev.InvalidArgumentError, phrases, fn)


def test_a_tensor_of_another_device_is_refused(make_device):
    device, foreign = make_device(2), make_device(2).split(X)
    calls = [device.split, device.replicate, device.unpack, device.concatenate]
    for call in [*calls, lambda tree: device.execute(len, tree)]:
        phrases = ['["t"]', "another ParallelDevice"]
        assert_refused(device, pdev.InvalidArgumentError, phrases, call, {"t": foreign})


def test_a_closed_device_takes_no_data(make_device):
    device = make_device(2)
    device.close()
    for call in [device.split, device.replicate, device.pack]:
        with pytest.raises(pdev.FailedPreconditionError, match=f"{call.__name__}.*closed"):
            call([X, X])
