"""NumPy on tensors, captured tensors, nested devices and placement."""

import operator
import threading

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import assert_mentions, assert_same

W = np.arange(6.0).reshape(3, 2)
EXPRESSIONS = {
    "layer": lambda t: np.tanh(t @ W) + 1,
    "array on the left": lambda t: W.T @ t.T,
    "NumPy scalar on the left": lambda t: np.float32(2) * t,
    "weak Python scalar": lambda t: t.astype(np.float32) * 2.5,
    "unary": lambda t: abs(-(+t)) * ~(t > 4),
    "index": lambda t: t[::-1, None, ..., 0],
    "mask": lambda t: t[t > 4],
    "tensor in an index tuple": lambda t: t[t[:, 0] > 2, 1:],
    "list as index": lambda t: t[:, [2, 0]],
    "methods": lambda t: t.reshape(-1).cumsum().clip(max=20).sum(axis=0, keepdims=True),
    "ufunc method": lambda t: np.add.reduce(t, axis=1),
    "several results": lambda t: (divmod(t, 4), np.modf(t / 4), t.nonzero()),
    "tensors in a list": lambda t: np.concatenate([t, W.T, t]),
    "tensor as keyword": lambda t: np.sum(t, axis=0, where=t > 4),
    "einsum": lambda t: np.einsum("ij,ik->jk", t, t),
    "named tuple": lambda t: np.linalg.eigh(t.T @ t),
    "creation": lambda t: np.zeros_like(t, dtype=np.int8),
}
OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor lt le gt ge eq ne"


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_numpy_works_on_each_component_of_a_tensor_given_or_captured(make_device, expression):
    device, x = make_device(3), np.arange(12.0).reshape(4, 3)
    tensor, expected = device.split(x), [expression(part) for part in np.array_split(x, 3)]
    assert_same(device.unpack(expression(tensor)), expected)
    assert_same(device.collect(lambda: expression(tensor)), expected)


@pytest.mark.parametrize("name", OPERATORS.split())
def test_operators_keep_their_operands_in_order(make_device, name):
    device, fn, parts = make_device(2), getattr(operator, name), [np.array([1, 3]), np.array([4])]
    tensor = device.pack(parts)
    assert_same(device.unpack(fn(tensor, 3)), [fn(part, 3) for part in parts])
    assert_same(device.unpack(fn(3, tensor)), [fn(3, part) for part in parts])
    assert_same(device.unpack(fn(tensor, tensor + 1)), [fn(part, part + 1) for part in parts])


def test_components_may_differ_in_length_and_even_in_rank(make_device):
    device = make_device(2)
    uneven = device.pack([np.array([1, 2]), np.array([5])])
    assert_same(device.unpack(uneven * 2), [np.array([2, 4]), np.array([10])])
    assert (uneven * 2).shape == (None,)
    ragged = device.pack([np.array([1, 2]), np.array([[5]])])
    with pytest.raises(pdev.InvalidArgumentError) as caught:
        _ = ragged.shape
    assert_mentions(caught.value, "(2,)", "(1, 1)")
    assert device.unpack(np.size(ragged)) == device.unpack(uneven.size) == [2, 1]


@pytest.mark.parametrize(
    "write",
    [
        lambda t: operator.iadd(t, 1),
        lambda t: operator.iadd(np.ones(2), t),
        lambda t: operator.setitem(t, 0, 1),
        lambda t: np.add(t, 1, out=t),
        lambda t: np.add(t, 1, np.ones(2)),
        lambda t: np.add.at(t, [0], 1),
        lambda t: np.copyto(np.ones(2), t),
        lambda t: t.cumsum(out=np.ones(2)),
        lambda t: t.sort(),
        lambda t: t.fill(0),
    ],
)
def test_in_place_forms_are_refused(make_device, write):
    x = np.array([4.0, 3, 2, 1])
    with pytest.raises(pdev.InvalidArgumentError, match="immutable"):
        write(make_device(2).split(x))
    assert x.tolist() == [4, 3, 2, 1]


def test_devices_never_write_one_file_at_once(make_device, tmp_path):
    with pytest.raises(pdev.InvalidArgumentError, match="concatenate"):
        np.save(tmp_path / "t.npy", make_device(2).device_ids)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("use", [len, list, np.asarray, bool, float, lambda t: t.item()])
def test_a_use_that_needs_one_value_names_the_ways_to_get_it(make_device, use):
    with pytest.raises(TypeError, match=r"unpack.*concatenate"):
        use(make_device(2).split(np.ones(2)))


def test_a_tensor_on_one_device_converts(make_device):
    tensor = make_device(1).split(np.array([1, 2]))
    assert (np.asarray(tensor).tolist(), bool(tensor.sum() == 3)) == ([1, 2], True)


def test_an_operation_takes_no_step_id_and_names_the_device_that_fails(make_device):
    device = make_device(2)
    with pytest.raises(IndexError) as caught:
        device.split(np.arange(3))[1]
    assert [outcome.state for outcome in pdev.outcomes(caught.value)] == ["ok", "failed"]
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        1 / device.device_ids
    assert device.collect(pdev.step_id) == [0, 0]


def test_a_captured_tensor_acts_as_the_devices_component(make_device):
    device = make_device(2)
    same, ids = device.replicate(np.array([1, 2])), device.device_ids
    total = device.execute(lambda x: same + x, np.ones(2, int))
    assert_same(device.unpack(total), [np.array([2, 3])] * 2)

    def use():
        own = np.zeros(2)
        own += ids
        return own.tolist(), "ab"[ids], len(same), f"{ids:02}", int(pdev.all_reduce(ids))

    assert device.collect(use) == [([0, 0], "a", 2, "00", 1), ([1, 1], "b", 2, "01", 1)]
    assert device.unpack(device.execute(lambda: ids)) == [0, 1]


def test_tensors_of_two_devices_do_not_mix(make_device):
    one, other = make_device(2).device_ids, make_device(2).device_ids
    with pytest.raises(pdev.InvalidArgumentError, match="another ParallelDevice"):
        one + other


@pytest.mark.needs("shared_memory")
def test_a_component_may_be_a_tensor_of_an_inner_device(make_device):
    outer, inner = make_device(2), make_device(2)
    product = outer.pack([inner.pack([1, 2]), 3]) * outer.pack([inner.pack([3, 3]), 3])
    pair, single = outer.unpack(product)
    assert (inner.unpack(pair), single) == ([3, 6], 9)
    with pytest.raises(pdev.InvalidArgumentError):
        outer.concatenate(outer.pack([inner.split(np.arange(4)), np.arange(2)]))


@pytest.mark.needs("shared_memory")
def test_inner_device_code_has_its_own_rank_and_sees_outer_tensors(make_device):
    outer, inner = make_device(2), make_device(3)
    tens = outer.pack([10, 20])
    sums = outer.collect(lambda: inner.collect(lambda: int(tens + pdev.rank())))
    assert sums == [[10, 11, 12], [20, 21, 22]]


@pytest.mark.needs("shared_memory")
def test_driving_an_enclosing_device_is_refused(make_device):
    outer, inner = make_device(2), make_device(2)
    with pytest.raises(pdev.FailedPreconditionError, match="itself"):
        outer.execute(lambda: inner.execute(lambda: outer.execute(pdev.rank)))
    assert outer.collect(lambda: inner.collect(pdev.rank)) == [[0, 1]] * 2


@pytest.mark.needs("shared_memory", "real_time")
@pytest.mark.parametrize("queued", [False, True])
def test_cancellation_passes_down_to_an_inner_step(make_device, queued):
    outer, inner = make_device(2, grace=None), make_device(2, grace=None)
    begun = threading.Event()

    def sleep():
        begun.set()
        pdev.sleep(1e6)

    def step():
        if pdev.rank() == 0:
            return inner.submit(sleep).result() if queued else inner.execute(sleep)
        begun.wait()
        raise KeyError

    with pytest.raises(KeyError) as caught:
        outer.execute(step)
    assert [outcome.state for outcome in pdev.outcomes(caught.value)] == ["cancelled", "failed"]
    assert inner.collect(pdev.rank) == [0, 1]
    inner.async_wait()


@pytest.mark.parametrize(
    ("placement", "dtype", "refused"),
    [
        ("silent", "f8", False),
        ("explicit", "i4", True),
        ("silent_for_int32", "i4", False),
        ("silent_for_int32", "i8", True),
    ],
)
def test_placement_governs_plain_arrays_alone(make_device, placement, dtype, refused):
    device, w = make_device(2, placement=placement), np.ones(1, dtype)

    def first(params):
        return params["w"][0]

    assert device.collect(first, device.replicate({"w": w})) == [1, 1]
    assert device.unpack(device.device_ids + np.float64(1) + 1) == [2, 3]
    assert device.map(np.negative, w) == [-1]
    if not refused:
        assert device.collect(first, {"w": w}) == [1, 1]
        return
    with pytest.raises(pdev.InvalidArgumentError) as caught:
        device.collect(first, {"w": w})
    assert_mentions(caught.value, 'args[0]["w"]', "params of first", placement, "replicate")
    with pytest.raises(pdev.InvalidArgumentError, match=placement):
        device.device_ids + w


def test_a_placement_warning_points_at_the_callers_line(make_device):
    device = make_device(2, placement="warn")
    with pytest.warns(UserWarning, match="replicated") as caught:
        assert device.collect(len, np.ones(3)) == [3, 3]
        np.add(device.device_ids, np.ones(3))
    assert [warning.filename for warning in caught] == [__file__] * 2
