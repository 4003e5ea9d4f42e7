"""Getting data on and off devices, and the tensors that hold it."""

import numpy as np
import pytest

import parallel_device as pdev
from tests.allocation import peak_allocation
from tests.contract.arrays import LAYOUTS, assert_mentions, assert_same, draw


@pytest.mark.parametrize("count", [1, 3, 4])
def test_split_cuts_as_array_split_does_and_concatenate_undoes_it(make_device, count):
    device = make_device(count)
    rng = np.random.default_rng(count)
    for shape, dtype in [((10, 2), "f8"), ((2,), "?"), ((0, 3), "i1"), ((3, 1, 5), ">f4")]:
        for axis in range(-len(shape), len(shape)):
            for layout in LAYOUTS.values():
                x = layout(draw(rng, shape, dtype))
                shards = device.split(x, axis)
                assert_same(device.unpack(shards), np.array_split(x, count, axis))
                whole = device.concatenate(shards, axis)
                assert_same(whole, x)
                assert whole.flags.writeable and not np.shares_memory(whole, x)


def test_split_over_one_axis_replicates_along_the_others(make_device):
    device = make_device({"dp": 2, "tp": 2})
    x = np.arange(15).reshape(3, 5)
    rows = device.split(x, over="dp")
    assert_same(device.unpack(rows), [x[:2], x[:2], x[2:], x[2:]])
    blocks = device.split(rows, 1, over="tp")
    assert_same(device.unpack(blocks), [x[:2, :3], x[:2, 3:], x[2:, :3], x[2:, 3:]])
    joined = device.concatenate(blocks, 1, over="tp")
    assert_same(device.unpack(joined), device.unpack(rows))
    assert_same(device.unpack(device.concatenate(joined, over="dp")), [x] * 4)


def test_over_orders_the_shards(make_device):
    device = make_device({"dp": 2, "tp": 2})
    for over, order in [(("tp", "dp"), [0, 2, 1, 3]), ([1, 2, 3, 0], [3, 0, 1, 2])]:
        shards = device.split(np.arange(4), over=over)
        assert device.concatenate(shards).tolist() == order
        assert device.concatenate(shards, over=over).tolist() == [0, 1, 2, 3]


def test_pack_makes_scalars_of_python_numbers(make_device):
    device = make_device(2)
    for values in [[10.0, 11.0], [5, 6], [0, 0.5], [True, False]]:
        tensor = device.pack(values)
        assert (tensor.shape, tensor.dtype) == ((), np.array(values).dtype)
        assert device.unpack(tensor) == values
        assert_same(device.concatenate(tensor), np.array(values))


def test_all_take_trees(make_device):
    device = make_device(2)
    assert device.unpack(device.pack([{"a": 0}, {"a": 1}])) == [{"a": 0}, {"a": 1}]
    tree = {"x": np.arange(3), "more": [(np.ones((5, 2)),), None]}
    assert_same(device.concatenate(device.split(tree)), tree)
    assert_same(device.unpack(device.replicate(tree)), [tree] * 2)


def placed(device, x, **options):
    return [
        device.split(x, **options),
        device.replicate(x, **options),
        device.pack([x, x], **options),
    ]


@pytest.mark.needs("shared_memory")
def test_tensors_borrow_memory(make_device):
    device, x = make_device(2), np.arange(4.0)
    for tensor in [*placed(device, x), device.execute(lambda a: a, x), device.execute(lambda: x)]:
        assert all(np.shares_memory(component, x) for component in tensor.components)


def test_components_are_read_only_and_the_callers_flags_stay(make_device):
    device, x = make_device(2), np.arange(4.0)
    for tensor in [*placed(device, x), *placed(device, x, copy=True), device.execute(lambda: x)]:
        assert not any(component.flags.writeable for component in tensor.components)
    assert x.flags.writeable


def test_copy_takes_a_snapshot(make_device):
    device, x = make_device(2), np.ones(4)
    tensors = placed(device, x, copy=True)
    x[:] = 0
    assert all(device.concatenate(tensor).all() for tensor in tensors)


def test_a_memory_map_is_data_like_any_other(make_device, tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(10.0))
    device = make_device(3)
    rows = device.split(np.load(tmp_path / "rows.npy", mmap_mode="r"))
    assert_same(device.collect(pdev.all_gather, rows), [np.arange(10.0)] * 3)


@pytest.mark.needs("shared_memory")
def test_splitting_a_memory_map_allocates_next_to_nothing(make_device, tmp_path):
    device = make_device(3)
    rows = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=(1 << 16, 1 << 10))
    assert peak_allocation(lambda: device.split(rows, 1)) < 1 << 20


def test_a_tensor_is_an_immutable_tuple_of_components(make_device):
    device = make_device(2)
    tensor = device.split(np.ones((3, 2), np.float32))
    assert (tensor.device, tensor.dtype, tensor.shape) == (device, np.float32, (None, 2))
    assert_same(tensor.components, (np.ones((2, 2), np.float32), np.ones((1, 2), np.float32)))
    with pytest.raises(AttributeError):
        tensor.components = ()


def test_components_of_different_ranks_have_no_shape(make_device):
    device = make_device(2)
    tensor = device.pack([np.array([1, 2]), np.array([[5]])])
    with pytest.raises(pdev.InvalidArgumentError) as caught:
        _ = tensor.shape
    assert_mentions(caught.value, "(2,)", "(1, 1)")
    assert device.collect(np.size, tensor) == [2, 1]
    assert "[[5]]" in repr(tensor)


def test_repr_is_short_and_labels_each_device(make_device):
    device = make_device(2)
    for value in [3, np.arange(1e6), np.ones((10,) * 6), np.array("long" * 1000)]:
        text = repr(device.replicate(value))
        assert "CPU:0" in text and "CPU:1" in text and len(text) < 300


def test_a_tensor_is_never_mistaken_for_one_array(make_device):
    tensor = make_device(2).pack([1, 0])
    for use in [len, iter, bool, np.asarray]:
        with pytest.raises(pdev.InvalidArgumentError, match=r"unpack.*concatenate"):
            use(tensor)
    alone = make_device(1).pack([7])
    assert np.asarray(alone) == 7 and bool(alone)
