"""Variables: one value a device, which a step changes on every device or on none."""

import copy
import queue
import threading
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.simulation import Phantom
from tests.freeing import is_freed

shared = pytest.mark.needs("shared_memory")
concurrent = pytest.mark.needs("shared_memory", "real_time")

Pair = namedtuple("Pair", "left right")


def values(variable):
    return [component.tolist() for component in variable.value.components]


def add_and_read(variable, x):
    variable.assign_add(x)
    return variable.value


# Values


def test_each_device_has_its_own_value_even_under_a_repeated_name(make_device):
    device = make_device(["CPU:0", "CPU:0"])
    v = device.variable(0)
    v.assign(20)
    earlier = v.value
    v.assign_add(device.pack([3, -2]))
    assert values(v) == [23, 18]
    assert device.unpack(earlier) == [20, 20]
    assert v.device is device


def test_a_device_sees_its_assignments_at_once_and_its_reads_are_snapshots(make_device):
    def step(v):
        before = v.value
        v.assign_add(pdev.rank() + 1)
        between = v.value
        v.assign(10 * between)
        return np.concatenate([before, between, v.value]).tolist()

    device = make_device(2)
    v = device.variable(np.array([1]))
    assert device.collect(step, v) == [[1, 2, 20], [1, 3, 30]]
    assert values(v) == [[20], [30]]


def test_devices_that_do_not_assign_keep_their_value(make_device):
    device = make_device(3)
    v = device.variable(5)
    device.collect(lambda: pdev.rank() == 1 and v.assign(6))
    assert values(v) == [5, 6, 5]


def test_a_tree_keeps_its_containers_its_order_of_keys_and_its_dtypes(make_device):
    device = make_device(2)
    v = device.variable({"z": Pair(np.float32(1), None), "a": [device.pack([1, 2])]})
    v.assign_add({"a": [10], "z": Pair(0.5, None)})
    v.value["a"].clear()
    device.execute(lambda: v.value["a"].clear())
    _, second = device.unpack(v.value)
    assert second == {"z": (1.5, None), "a": [12]} and list(second) == ["z", "a"]
    assert second["z"].left.dtype == np.float32


def test_shapes_may_differ_between_devices_and_assign_may_change_them(make_device):
    device = make_device(3)
    v = device.variable(device.split(np.arange(2)))
    v.assign_add(1)
    assert values(v) == [[1], [2], []]
    device.execute(lambda: v.assign(np.append(v.value, 9)))
    assert values(v) == [[1, 9], [2, 9], [9]]


@pytest.mark.parametrize(("first", "short", "long"), [("abc", "d", "defg"), (b"ab", b"cd", b"cde")])
def test_text_is_assigned_if_it_fits_and_never_cut_short(make_device, first, short, long):
    v = make_device(2).variable(first)
    v.assign(short)
    with pytest.raises(pdev.InvalidArgumentError, match="keeps its dtype"):
        v.assign(long)
    assert values(v) == [short, short]
    assert v.value.dtype == np.array(first).dtype


def test_a_variable_can_hold_a_phantom(make_device):
    v = make_device(2).variable(Phantom((10**6, 10**6), "float32"))
    v.assign_add(v.value)
    assert (v.value.shape, v.value.dtype) == ((10**6, 10**6), np.float32)


def test_host_calls_take_no_step_id_and_need_no_placement(make_device):
    device = make_device(2, placement="explicit")
    v = device.variable(np.zeros(1))
    v.assign(np.ones(1))
    assert values(v) == [[1], [1]]
    assert device.collect(pdev.step_id) == [0, 0]


@pytest.mark.parametrize("how", ["plain", "replicate", "split"])
def test_a_variable_never_borrows_from_the_host(make_device, how):
    device = make_device(1)
    place = getattr(device, how, lambda x: x)
    source = np.array([1, 2])
    made, assigned = device.variable(place(source)), device.variable(0)
    assigned.assign(place(source))
    source[:] = 0
    assert values(made) == values(assigned) == [[1, 2]]


def test_a_variable_never_borrows_from_device_code(make_device):
    def step(v):
        buffer = np.array([1, 2])
        view = buffer[:]
        view.flags.writeable = False
        v.assign(view)
        buffer[:] = 0

    device = make_device(2)
    v = device.variable(0)
    device.execute(step, v)
    assert values(v) == [[1, 2], [1, 2]]


def test_a_read_cannot_be_written_to_or_reshaped_into_the_variable(make_device):
    device = make_device(2)
    v = device.variable(np.zeros(2))
    with pytest.raises(ValueError, match="read-only"):
        device.execute(lambda: v.value.fill(1))
    with pytest.raises(ValueError, match="WRITEABLE"):
        device.execute(lambda: v.value.setflags(write=True))
    if np.lib.NumpyVersion(np.__version__) < "2.6.0":  # it reshapes even a read-only array
        device.execute(lambda: v.value.resize((2, 1)))
    else:
        with pytest.raises(ValueError, match="read-only"):
            device.execute(lambda: v.value.resize((2, 1)))
    assert values(v) == [[0, 0], [0, 0]]


# All or nothing


def raise_on_one():
    if pdev.rank() == 1:
        raise KeyError


def swallow_a_mismatch():
    try:
        pdev.all_reduce(np.ones(1 + pdev.rank()))
    except pdev.MismatchError:
        return


FAILURES = {
    "an error": (raise_on_one, KeyError),
    "results that differ": (lambda: [0] * pdev.rank(), pdev.MismatchError),
    "a result that is no array": (object, pdev.InvalidArgumentError),
    "a swallowed mismatch": (swallow_a_mismatch, pdev.MismatchError),
    "an unread message": (lambda: pdev.send(1, 1 - pdev.rank()), pdev.MismatchError),
    "a deadlock": (lambda: pdev.barrier() if pdev.rank() else None, pdev.DeadlockError),
    "a timeout": (lambda: pdev.sleep(1e6 * pdev.rank()), pdev.DeadlineExceededError),
}


@pytest.mark.parametrize("submitted", [False, True])
@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_step_changes_no_variable_on_any_device(make_device, failure, submitted):
    fail, error = FAILURES[failure]

    def step(a, b):
        a.assign_add(1)
        b.assign(-1)
        pdev.barrier()
        return fail()

    device = make_device(2)
    a, b = device.variable(device.pack([1, 2])), device.variable(7)
    timeout = 0.1 if failure == "a timeout" else None
    with pytest.raises(error):
        if submitted:
            device.submit(step, a, b, timeout=timeout).result()
        else:
            device.execute(step, a, b, timeout=timeout)
    assert (values(a), values(b)) == ([1, 2], [7, 7])
    assert device.collect(add_and_read, a, 10) == [11, 12]


@shared
def test_a_cancelled_step_changes_nothing_though_every_device_returns(make_device):
    def step():
        v.assign(1)
        if pdev.rank() == 1:
            manager.start_cancel()

    device, manager = make_device(2), pdev.CancellationManager()
    v = device.variable(0)
    with pytest.raises(pdev.CancelledError):
        device.execute(step, cancellation=manager)
    assert values(v) == [0, 0]


@concurrent
def test_a_step_that_races_with_its_cancellation_commits_only_if_it_succeeds(
    make_device, eager_switching
):
    device = make_device(3)
    v, succeeded = device.variable(0), 0
    for round in range(150):
        manager = pdev.CancellationManager()
        future = device.submit(v.assign_add, 1, cancellation=manager)
        threading.Event().wait(round % 15 * 5e-5)  # moves the cancellation across the step
        manager.start_cancel()
        succeeded += future.exception() is None
        assert values(v) == [succeeded] * 3


@shared
def test_an_abandoned_thread_can_neither_assign_nor_read(make_device, release):
    def step():
        v.assign(1)
        if pdev.rank() == 1:
            release.wait()
            for late in lambda: v.assign(2), lambda: v.assign_add(2), lambda: v.value:
                try:
                    seen.put(late())
                except pdev.Cancelled:
                    seen.put("cancelled")

    device, seen = make_device(2), queue.Queue()
    v = device.variable(0)
    with pytest.raises(pdev.DeadlineExceededError):
        device.execute(step, timeout=0.1)
    v.assign_add(10)
    release.set()
    assert [seen.get(timeout=10) for _ in range(3)] == ["cancelled"] * 3
    assert values(v) == [10, 10]


# The sequence of steps


def test_host_calls_take_their_place_among_submitted_steps(make_device):
    def append(v, digit):
        pdev.sleep(0.01 * pdev.rank())
        v.assign(10 * v.value + digit)
        if digit == 9:
            raise_on_one()

    device = make_device(2)
    v = device.variable(0)
    _, failed, _ = [device.submit(append, v, digit) for digit in (1, 9, 2)]
    read = v.value
    device.submit(append, v, 3)
    v.assign_add(1000)
    device.start_execute(append, v, 4)
    assert values(v) == [11234, 11234]
    device.join()
    assert device.unpack(read) == [12, 12]
    assert isinstance(failed.exception(), KeyError)


@concurrent
def test_host_threads_lose_no_update_and_never_see_half_a_step(make_device, eager_switching):
    def work(_):
        for _ in range(25):
            v.assign_add(1)
            device.submit(v.assign_add, 1)
            assert len(set(values(v))) == 1

    device = make_device(3)
    v = device.variable(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert values(v) == [200] * 3


# Nested devices and maps


@shared
def test_inner_devices_read_the_enclosing_devices_value_and_cannot_assign_it(make_device):
    outer, inner = make_device(2), make_device(3)
    v = outer.variable(outer.pack([10, 20]))
    seen = outer.collect(lambda: (v.assign_add(1), inner.collect(lambda: int(v.value)))[1])
    assert seen == [[11] * 3, [21] * 3]
    with pytest.raises(pdev.FailedPreconditionError, match="enclosing device"):
        outer.execute(lambda: inner.execute(v.assign, 0))
    assert values(v) == [11, 21]


@shared
def test_an_inner_step_commits_by_itself(make_device):
    outer, inner = make_device(1), make_device(2)
    kept, dropped = inner.variable(0), outer.variable(0)
    with pytest.raises(ZeroDivisionError):
        outer.execute(lambda: (dropped.assign(1), kept.assign(1), 1 / 0))
    assert (values(kept), values(dropped)) == ([1, 1], [0])


@concurrent
def test_an_abandoned_inner_thread_cannot_read_the_enclosing_variable(make_device, release):
    def late():
        release.wait()
        try:
            seen.put(v.value)
        except pdev.Cancelled:
            seen.put("cancelled")

    outer, inner, seen = make_device(1), make_device(1), queue.Queue()
    v = outer.variable(0)
    with pytest.raises(pdev.DeadlineExceededError):
        outer.execute(lambda: inner.execute(late, timeout=0.1))
    release.set()
    assert seen.get(timeout=10) == "cancelled"


def test_a_chunk_reads_a_variable_only_if_every_device_has_the_same_value(make_device):
    device = make_device(2)
    v = device.variable({"scale": 2, "unused": np.nan})

    def scaled():
        return device.map(lambda x: v.value["scale"] * x, np.arange(4)).tolist()

    assert scaled() == [0, 2, 4, 6]
    v.assign_add({"scale": device.pack([0, 1]), "unused": 0})
    with pytest.raises(pdev.InvalidArgumentError, match="differs between devices"):
        scaled()
    v.assign_add({"scale": device.pack([1, 0]), "unused": 0})
    assert scaled() == [0, 3, 6, 9]


@pytest.mark.parametrize("call", ["assign", "assign_add"])
def test_a_chunk_cannot_assign(make_device, call):
    device = make_device(2)
    v = device.variable(0)
    with pytest.raises(pdev.FailedPreconditionError, match=f"{call} cannot be called inside a ch"):
        device.map(lambda x: getattr(v, call)(1), np.arange(4))
    assert values(v) == [0, 0]


# Bad input


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize(
    ("first", "call", "x", "message"),
    [
        (1, "assign", 0.5, "x is float, but the variable holds int64"),
        (np.int8(1), "assign_add", 300, "keeps its dtype"),
        (np.float16(1), "assign", 1e9, "keeps its dtype"),
        (np.ones(2, "f4"), "assign", np.ones(2), r"float64\[2\], but the variable holds float32"),
        (np.ones(2), "assign", [1.0, 2.0], "np.asarray"),
        (np.ones(2), "assign_add", np.ones(1), "a scalar or the same shape"),
        (1.0, "assign_add", np.ones(2), "a scalar or the same shape"),
        ({"a": 1}, "assign", {"b": 1}, "keeps its containers and keys"),
        ({"a": 1, "b": 1}, "assign", {"a": 2, "b": 0.5}, r'x\["b"\] is float'),
        (1, "assign", None, "keeps its containers and keys"),
        (1, "assign", {1}, "not an array or a scalar"),
        (1, "assign", np.array([{}]), "object array"),
        (1, "assign", np.ma.array([1]), "masked array"),
        (True, "assign_add", True, "only to numbers"),
        (np.array(["ab"]), "assign_add", np.array(["cd"]), "only to numbers"),
    ],
)
def test_a_bad_assignment_is_refused_whole(make_device, first, call, x, message, on_host):
    device = make_device(2)
    v = device.variable(first)
    with pytest.raises(pdev.InvalidArgumentError, match=message):
        getattr(v, call)(x) if on_host else device.execute(lambda: getattr(v, call)(x))
    np.testing.assert_equal(device.unpack(v.value), [first, first])


def test_a_host_assignment_that_one_device_refuses_changes_none(make_device):
    device = make_device(2)
    v = device.variable(device.split(np.arange(3)))
    with pytest.raises(pdev.InvalidArgumentError, match="same shape"):
        v.assign_add(np.array([1, 1]))
    assert values(v) == [[0, 1], [2]]


def test_a_bad_first_value_is_refused(make_device):
    device = make_device(2)
    with pytest.raises(pdev.InvalidArgumentError, match=r'x\["f"\] is'):
        device.variable({"f": print})
    with pytest.raises(pdev.InvalidArgumentError, match="more than 64 bits"):
        device.variable(1 << 70)
    with pytest.raises(pdev.InvalidArgumentError, match="another ParallelDevice"):
        device.variable(make_device(2).device_ids)


def test_a_variable_does_not_pass_for_its_value(make_device):
    device = make_device(2)
    v = device.variable(False)
    for use in np.asarray, bool, v.assign, device.split, partial(device.execute, pdev.all_reduce):
        with pytest.raises(pdev.InvalidArgumentError, match=r"\.value"):
            use(v)
    with pytest.raises(TypeError, match=r"device\.save"):
        copy.copy(v)
    with pytest.raises(TypeError, match=r"device\.variable"):
        pdev.Variable(0)


def test_a_closed_devices_variable_refuses_reads_and_assignments(make_device):
    with make_device(2) as device:
        v = device.variable(0)
    for use in lambda: v.value, lambda: v.assign(1), lambda: device.variable(0):
        with pytest.raises(pdev.FailedPreconditionError, match="closed"):
            use()


# Memory


@shared
def test_values_are_freed_once_replaced_discarded_or_dropped(make_device, no_collector):
    def step(v, fail):
        v.assign_add(1)
        arrays.append(weakref.ref(v.value.base))
        if fail:
            raise KeyError

    def alive():
        return [not is_freed(array) for array in arrays]

    device, arrays = make_device(1), []
    v = device.variable(np.zeros(3))
    device.execute(step, v, False)
    device.execute(step, v, False)
    try:
        device.execute(step, v, True)
    except KeyError:
        assert alive() == [False, True, False]
    del v
    assert alive() == [False, False, False]


@shared
def test_neither_a_commit_nor_a_read_copies_and_a_plain_value_is_stored_once(make_device):
    device = make_device(2)
    v = device.variable(np.zeros(3))
    assert np.shares_memory(*v.value.components)
    during = device.collect(add_and_read, v, 1)
    assert all(map(np.shares_memory, during, v.value.components))


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: {"state": [v]}])
def test_a_variable_of_an_unrelated_device_is_refused_as_an_argument(make_device, wrap):
    foreign = wrap(make_device(2).variable(0))
    with pytest.raises(pdev.InvalidArgumentError, match=r"args\[0\].* variable of another"):
        make_device(3).execute(lambda state: None, foreign)


def test_a_future_is_no_value_and_the_error_says_how_to_get_one(make_device):
    device = make_device(2)
    with pytest.raises(pdev.InvalidArgumentError, match=r"x is a future.*\.result\(\)"):
        device.variable(device.submit(pdev.rank))
