"""Objects that stay on their devices, and objects that travel."""

import collections
import pickle
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import parallel_device as pdev
from tests import freeing


def test_a_created_object_need_not_pickle_and_lasts(make_device):
    device = make_device(2)
    state = device.create(
        lambda rows, scale: {"lock": threading.Lock(), "seen": [int(rows.sum()) * scale]},
        device.split(np.arange(4)),
        kwargs={"scale": 10},
    )
    device.execute(lambda own: own["seen"].append("argument"), state)
    device.execute(lambda tree: tree["a"][0]["seen"].append("tree"), {"a": [state, 1]})
    device.submit(lambda own: own["seen"].append("keyword"), kwargs={"own": state}).result()
    device.execute(lambda: state.value["seen"].append("captured"))
    uses = ["argument", "tree", "keyword", "captured"]
    assert device.collect(lambda own: own["seen"], state) == [[10, *uses], [50, *uses]]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("make", [lambda: None, lambda: (1, [2]), lambda: np.zeros(5000)])
def test_whatever_is_created_arrives_as_itself(make_device, count, make):
    device = make_device(count)
    handle = device.create(make)
    assert device.collect(lambda own: own is handle.value, handle) == [True] * count
    assert device.collect(type, handle) == [type(make())] * count


def test_a_failed_step_does_not_undo_changes_to_an_object(make_device):
    device = make_device(2)
    seen = device.create(list)
    with pytest.raises(ZeroDivisionError):
        device.execute(lambda own: (own.append(1), pdev.barrier(), 1 / 0), seen)
    assert device.collect(list, seen) == [[1], [1]]


def test_each_chunk_uses_the_object_of_its_device(make_device):
    device = make_device(2)
    rows = device.create(list)
    device.map(lambda x: rows.value.extend(x.tolist()) or x, np.arange(100))
    assert sorted(sum(device.collect(list, rows), start=[])) == list(range(100))  # noqa: RUF017


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.usefixtures("no_collector")
def test_objects_are_freed_with_their_handle(make_device, fails):
    def make(references):
        references.append(weakref.ref(thing := collections.UserList()))
        pdev.barrier()
        if fails and pdev.rank():
            del thing
            raise KeyError
        return thing

    device = make_device(2)
    references = device.create(list)
    if fails:
        with pytest.raises(KeyError):
            device.create(make, references)
    else:
        handle = device.create(make, references)
        assert device.collect(lambda own: own[0]() is not None, references) == [True, True]
        with pytest.raises(ZeroDivisionError):
            device.execute(lambda own: 1 / 0, handle)
        del handle
    device.execute(pdev.barrier)
    assert device.collect(lambda own: freeing.is_freed(own[0]), references) == [True, True]


def test_a_handle_of_another_device_is_refused(make_device):
    device = make_device(2)
    with pdev.ParallelDevice(2) as other:
        handle = other.create(list)
        with pytest.raises(pdev.InvalidArgumentError, match=r"args\[0\].* another .*create\(\)"):
            device.execute(len, handle)
        with pytest.raises(pdev.ParallelDeviceError, match="PerDevice"):
            device.execute(lambda: handle.value)
    assert device.collect(len, device.create(list)) == [0, 0]


def test_a_handle_is_not_its_objects(make_device):
    device = make_device(2)
    handle = device.create(lambda: np.ones(1))
    with pytest.raises(pdev.FailedPreconditionError, match=r"collect\(fn, handle\)"):
        _ = handle.value
    assert device.collect(len, handle) == [1, 1]
    for call in pdev.all_reduce, pdev.broadcast, pdev.all_gather_object:
        with pytest.raises(pdev.InvalidArgumentError, match=r"x is a PerDevice.* its \.value"):
            device.collect(lambda call=call: call(handle))
    assert device.collect(lambda: pdev.all_reduce(handle.value)) == [2, 2]
    with pytest.raises(TypeError, match="PerDevice"):
        pickle.dumps(handle)


def test_an_inner_device_gets_the_object_of_the_device_that_drives_it(make_device):
    def step():
        with pdev.ParallelDevice(2) as inner:
            return inner.collect(lambda own: (own, handle.value), handle)

    device = make_device(2)
    handle = device.create(pdev.rank)
    assert device.collect(step) == [[(0, 0)] * 2, [(1, 1)] * 2]


def relay(x):
    sending = pdev.start(pdev.send, x, (pdev.rank() + 1) % pdev.size())
    return pdev.recv(), sending.wait()


CARRIERS = {
    "send": (lambda x: relay(x)[0], [2, 0, 1]),
    "shift": (pdev.shift, [2, 0, 1]),
    "broadcast": (lambda x: pdev.broadcast(x if pdev.rank() == 1 else None, root=1), [1, 1, 1]),
    "started": (lambda x: pdev.start(pdev.broadcast, x).wait(), [0, 0, 0]),
    "all_gather_object": (lambda x: pdev.all_gather_object(x)[2], [2, 2, 2]),
}


@pytest.mark.parametrize(("carry", "sources"), CARRIERS.values(), ids=CARRIERS)
def test_each_recipient_gets_a_copy_of_its_own(make_device, carry, sources):
    class Local:
        def __init__(self):
            self.ranks = [pdev.rank()]

    def step():
        x = {"object": Local(), "set": {pdev.rank()}, "large": np.full(20_000, pdev.rank())}
        got = carry(x)
        got["object"].ranks.append("changed")
        pdev.barrier()
        assert type(got["object"]) is Local and x["object"].ranks == [pdev.rank()]
        return got["object"].ranks, got["set"], got["large"][-1]

    assert make_device(3).collect(step) == [([s, "changed"], {s}, s) for s in sources]


def test_gathered_objects_may_differ_in_every_way(make_device):
    values = [None, [1, 2], {"a": {3}}, "text"]
    device = make_device({"a": 2, "b": 2})
    gathered = device.collect(lambda: pdev.all_gather_object(values[pdev.rank()], over="b"))
    assert gathered == [values[:2], values[:2], values[2:], values[2:]]


def test_a_captured_tensor_inside_an_object_travels_as_its_component(make_device):
    device = make_device(2)
    ids = device.device_ids
    assert device.collect(lambda: int(pdev.shift(SimpleNamespace(id=ids)).id)) == [1, 0]


@pytest.mark.parametrize("carry", [each for each, _ in CARRIERS.values()], ids=CARRIERS)
def test_an_object_that_cannot_be_copied_is_named(make_device, carry):
    device = make_device(3)
    named = r'x(\["job"\] is a SimpleNamespace| is a dict) that cannot be copied.*lock.*plain data'
    with pytest.raises(pdev.InvalidArgumentError, match=named):
        device.collect(lambda: carry({"job": SimpleNamespace(lock=threading.Lock(), n=1)}))
    assert device.collect(lambda: carry({"job": SimpleNamespace(n=1)})["job"].n) == [1, 1, 1]


def test_a_shift_takes_objects_on_all_devices_or_on_none(make_device):
    device = make_device(2)
    with pytest.raises(pdev.MismatchError, match=r"(?s)kind of value.*set.*int.*send and recv"):
        device.collect(lambda: pdev.shift(7 if pdev.rank() else {1}))
    assert device.collect(lambda: relay(7 if pdev.rank() else {1})[0]) == [7, {1}]
