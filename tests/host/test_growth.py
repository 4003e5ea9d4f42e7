"""Large trees cost no more than they must. Work is counted, and never timed."""

import warnings
from unittest import mock

import numpy as np
import optree
import pytest

import parallel_device as pdev
from parallel_device.rules import aliasing, trees
from tests.allocation import peak_allocation

LEAVES = 200
NUMBERS = list(range(50_000))


@pytest.fixture
def device():
    with pdev.ParallelDevice(2) as device:
        yield device


def counting(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def columns():
    return list(np.arange(4.0 * LEAVES).reshape(4, LEAVES).T)


@pytest.mark.parametrize("tree", [NUMBERS, {"numbers": NUMBERS, "array": np.ones(1)}])
def test_a_list_of_numbers_reaches_a_step_without_being_taken_apart(device, tree):
    device.execute(len, [])
    assert peak_allocation(lambda: device.execute(len, tree)) < len(NUMBERS)


REFUSALS = {
    r"x\[0\] is a scalar": lambda device: device.split(NUMBERS),
    r'x\["a"\]\[0\]\[0\] is a scalar': lambda device: device.split({"a": [NUMBERS, NUMBERS]}),
    r"x\[0\] is 0, not a ParallelTensor": lambda device: device.concatenate(NUMBERS),
    r"arrays\[0\]\[0\] is int": lambda device: device.map(abs, NUMBERS),
    r"out\[0\] must be a writable": lambda device: device.map(abs, np.ones(1), out=NUMBERS),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_list_of_numbers_is_refused_without_being_taken_apart(device, message):
    def refuse():
        with pytest.raises(pdev.InvalidArgumentError, match=message):
            REFUSALS[message](device)

    assert peak_allocation(refuse) < len(NUMBERS)


def test_one_leaf_of_a_long_list_is_named_without_naming_the_others():
    structure = optree.tree_structure({"a": NUMBERS})
    assert peak_allocation(lambda: trees.path("x", structure, 7)) < len(NUMBERS)


def test_the_warnings_about_a_tree_go_through_it_once():
    with (
        pdev.ParallelDevice(2, placement="warn") as device,
        warnings.catch_warnings(record=True, action="always") as caught,
        counting(trees, "path") as path,
        counting(trees, "paths") as paths,
    ):
        device.execute(len, [np.ones(1)] * LEAVES)
    assert path.call_count + paths.call_count == 1
    assert [str(w.message).split()[0] for w in caught] == [f"args[0][{i}]" for i in range(LEAVES)]


def test_unpacking_nested_tensors_spells_no_path(device):
    with pdev.ParallelDevice(1) as outer, counting(trees, "path") as path:
        nested = outer.pack([device.split([np.ones(2)] * 3)])
        assert outer.collect(lambda: len(device.unpack(nested)[0])) == [3]
    assert not path.called


def test_map_does_not_compare_every_output_with_every_other_array(device):
    x = columns()
    with counting(np, "shares_memory") as exact, counting(aliasing, "may_alias") as rough:
        device.map(lambda tree: tree[::-1], x, out=x, chunk_rows=4)
    assert np.array_equal(x, columns()[::-1])
    assert exact.call_count + rough.call_count < LEAVES**2 / 4


def test_all_reduce_does_not_compare_every_column_with_every_other():
    x = columns()
    with pdev.ParallelDevice(1) as device, counting(np, "shares_memory") as exact:
        device.execute(lambda: pdev.all_reduce(x, out=x))
    assert 0 < exact.call_count < LEAVES**2 / 4
