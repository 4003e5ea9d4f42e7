"""The memory of a large result is used again, but never while anybody can still see it."""

import sys
import weakref

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.rules import aliasing, memory
from parallel_device.simulation import Simulator
from tests.freeing import free_what_waits, is_freed

SIZE = 4 << 20  # bytes, the least that is kept
CALLS = [pdev.all_gather, pdev.all_to_all, pdev.all_reduce]
HOLDS = {
    "itself": lambda y: y,
    "view of a view": lambda y: y[8:].reshape(-1, 8).T[1],
    "memoryview": memoryview,
    "frombuffer": lambda y: np.frombuffer(y.data, np.uint8),
    "strided": lambda y: np.lib.stride_tricks.sliding_window_view(y, 1),
}


@pytest.fixture(autouse=True)
def no_spares():
    memory.release()
    yield
    memory.release()


@pytest.fixture
def device():
    with pdev.ParallelDevice(2) as device:
        yield device


def filled(value):
    return np.full(SIZE, value, np.uint8)


def block_of(array):
    """A weak reference to the array that owns the memory. An address could recur by chance."""
    while isinstance(array, np.ndarray):
        array = array.base
    return weakref.ref(array._block)


def result_of(device, call, value):
    """The first device's result, once the devices have dropped all else."""
    result = device.collect(lambda: call(filled(value)))[0]
    device.execute(int)
    free_what_waits()
    return result


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("call", CALLS)
def test_later_calls_do_not_overwrite_a_result_that_is_held(device, call, hold):
    held = HOLDS[hold](result_of(device, call, 1))
    before = np.array(held)
    result_of(device, call, 7)
    assert np.array_equal(held, before)


@pytest.mark.parametrize("call", CALLS)
def test_a_device_may_keep_one_leaf_of_each_result(device, call):
    def step():
        kept = [call({"kept": filled(n), "dropped": filled(99)})["kept"] for n in range(4)]
        return [(y.min(), y.max()) for y in kept]

    factor = 2 if call is pdev.all_reduce else 1
    assert device.collect(step) == [[(factor * n, factor * n) for n in range(4)]] * 2


@pytest.mark.parametrize("call", CALLS)
def test_the_memory_of_a_dropped_result_is_used_again(device, call):
    def blocks():
        found = device.collect(lambda: block_of(call(filled(1))))
        free_what_waits()
        return found

    first, second = blocks(), blocks()
    assert all(block() is not None for block in first)
    assert {id(block()) for block in first} == {id(block()) for block in second}


@pytest.mark.parametrize("kind", [pdev.ParallelDevice, Simulator])
def test_closing_frees_spare_blocks_at_once_and_the_others_when_they_are_dropped(kind):
    with kind(2) as device:
        held = result_of(device, pdev.all_reduce, 1)
        spare, in_use = block_of(result_of(device, pdev.all_reduce, 2)), block_of(held)
        assert not is_freed(spare)
    assert is_freed(spare)
    assert (held == 2).all()
    del held
    assert is_freed(in_use)


def test_a_new_size_frees_the_spare_blocks():
    spare = block_of(memory.take(SIZE))
    assert spare() is not None
    memory.take(SIZE + 1)
    assert spare() is None


def test_only_so_much_is_kept_spare(monkeypatch):
    monkeypatch.setattr(memory, "MOST_KEPT_BYTES", 2 * SIZE)
    blocks = list(map(block_of, [memory.take(SIZE) for _ in range(5)]))
    assert sum(block() is not None for block in blocks) == 2


def test_a_block_beyond_that_is_not_kept(monkeypatch):
    monkeypatch.setattr(memory, "MOST_KEPT_BYTES", SIZE)
    block = block_of(memory.take(SIZE + 1))
    assert block() is None


def test_dropping_a_result_runs_no_python_which_would_swallow_ctrl_c(no_collector):
    result, events = memory.take(SIZE), []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del result
    sys.setprofile(None)
    assert "call" not in events


@pytest.mark.parametrize("call", CALLS)
def test_a_result_cannot_be_made_writable(device, call):
    with pytest.raises(ValueError, match="WRITEABLE"):
        result_of(device, call, 1).setflags(write=True)


def test_results_are_known_not_to_alias_each_other(device):
    one, other = (result_of(device, pdev.all_reduce, value) for value in (1, 2))
    assert aliasing.may_alias(one, one[1:]) and not aliasing.may_alias(one, other)
