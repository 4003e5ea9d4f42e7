"""`map_tasks`, and what it shares with `map`: random numbers, objects and time limits."""

import itertools
import threading
import weakref

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.simulation import Simulator
from tests.contract.arrays import assert_mentions
from tests.freeing import is_freed

live = pytest.mark.needs("shared_memory", "real_time")
every_map = pytest.mark.parametrize("call", ["map", "map_reduce", "map_tasks"])


def notes(error):
    return "\n".join(error.__notes__)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_any_values_come_back_in_order(make_device, count, eager_switching):
    device, values = make_device(count), [None, b"\1\0", {"a": [1]}, {2}, (), range(3), *range(30)]
    assert device.map_tasks(lambda *x: x, values, iter(values)) == [(x, x) for x in values]
    assert device.map_tasks(str, []) == device.map_tasks(str, iter(())) == []


def test_a_failure_names_its_task_and_ends_an_endless_generator(make_device):
    read = []

    def endless():
        for number in itertools.count():
            read.append(number)
            yield {"rate": number}

    def fn(settings):
        if settings["rate"] == 1:
            raise StopIteration  # which must not pass for the end of the tasks
        pdev.sleep(1e6)

    with pytest.raises(StopIteration) as caught:
        make_device(2, grace=None).map_tasks(fn, endless())
    assert "Raised in map_tasks, on task 1: {'rate': 1}" in caught.value.__notes__
    assert read == [0, 1]


def test_one_device_at_a_time_is_in_a_generator(make_device):
    def pausing():
        for number in range(12):
            pdev.sleep(0.001)  # the others come for their tasks meanwhile
            yield number

    assert make_device(5).map_tasks(abs, pausing()) == list(range(12))


def test_a_generators_error_is_the_calls_error(make_device):
    device = make_device(2)
    with pytest.raises(ZeroDivisionError) as caught:
        device.map_tasks(max, range(9), (1 // (3 - number) for number in range(9)))
    assert "reading task 3 from iterables[1]" in notes(caught.value)
    with pytest.raises(pdev.FailedPreconditionError, match="would wait for itself"):
        device.map_tasks(abs, (device.collect(pdev.rank) for _ in range(2)))


def test_an_iterable_that_is_tied_to_its_thread_can_be_listed(make_device):
    sqlite3, device = pytest.importorskip("sqlite3"), make_device(2)
    connection = sqlite3.connect(":memory:")
    with pytest.raises(sqlite3.ProgrammingError) as caught:
        device.map_tasks(sum, connection.execute("select 1, 2"))
    assert "pass a list(...)" in notes(caught.value)
    assert device.map_tasks(sum, list(connection.execute("select 1, 2"))) == [3]
    connection.close()


@pytest.mark.parametrize("given", [list, iter])
def test_iterables_must_be_equally_long(make_device, given):
    device = make_device(2)
    with pytest.raises(pdev.InvalidArgumentError) as caught:
        device.map_tasks(pow, given([2, 3, 4]), given([2, 2]))
    assert_mentions(caught.value, "iterables[1] has 2 item(s), but iterables[0]", "islice(..., 2)")
    assert device.map_tasks(pow, itertools.islice([2, 3, 4], 2), [2, 2]) == [4, 9]


def test_a_constant_can_be_repeated(make_device):
    device = make_device(2)
    with pytest.raises(pdev.InvalidArgumentError, match=r"iterables\[1\] is 2.*itertools.repeat"):
        device.map_tasks(pow, [2, 3], 2)
    assert device.map_tasks(pow, [2, 3], itertools.repeat(2)) == [4, 9]
    assert device.map_tasks(pow, itertools.count(2), [2, 2]) == [4, 9]
    with pytest.raises(pdev.InvalidArgumentError, match="has 1 item"):
        device.map_tasks(pow, [2, 3], itertools.repeat(2, 1))
    with pytest.raises(pdev.InvalidArgumentError, match="at least one iterable"):
        device.map_tasks(pow)


@live
def test_idle_devices_take_the_tasks_behind_a_slow_one(make_device):
    last = threading.Event()

    def fn(number):
        if number == 49:
            last.set()
        return number > 0 or last.wait(10)

    assert all(make_device(2).map_tasks(fn, range(50)))


@live
def test_no_task_begins_after_a_failure_during_its_reading(make_device):
    begun, is_reading = [], threading.Event()

    def tasks():
        yield 0
        is_reading.set()
        with pytest.raises(pdev.Cancelled):
            pdev.sleep(1e6)
        yield 1

    def fn(number):
        begun.append(number)
        is_reading.wait()
        raise KeyError

    with pytest.raises(KeyError):
        make_device(2).map_tasks(fn, tasks())
    assert begun == [0]


@pytest.mark.needs("shared_memory")
@pytest.mark.parametrize("fn", [len, lambda x: 1 / 0])
def test_nothing_holds_a_task_afterwards(make_device, no_collector, fn):
    device, x = make_device(2), np.ones(1)
    reference = weakref.ref(x)
    try:
        device.map_tasks(fn, [x] * 3)
    except ZeroDivisionError:
        assert reference() is x
    del x
    assert is_freed(reference)


def test_a_task_cannot_depend_on_its_device(make_device):
    with pytest.raises(pdev.FailedPreconditionError, match="a task of map_tasks"):
        make_device(2).map_tasks(lambda _: pdev.rank(), range(2))


def test_chunks_and_tasks_use_their_devices_objects(make_device):
    device = make_device(2)
    seen = device.create(lambda: (threading.Lock(), []))
    device.map_tasks(lambda number: seen.value[1].append(number), range(4))
    device.map(lambda x: seen.value[1].extend(x.tolist()) or x, np.arange(4, 8))
    first, second = device.collect(lambda own: own[1], seen)
    assert first[0] == 0 and second[0] == 1 and sorted(first + second) == list(range(8))
    with pytest.raises(pdev.FailedPreconditionError, match=r"PerDevice .* inside an operator"):
        device.map_reduce(len, np.ones(2), op=lambda a, b: seen.value)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_random_numbers_depend_on_the_seed_the_map_and_the_piece(make_device, count):
    def expected(earlier_maps, pieces):
        sequences = (np.random.SeedSequence(7, spawn_key=(2, earlier_maps, i)) for i in pieces)
        return [np.random.default_rng(each).random(2).tolist() for each in sequences]

    def draw(_):
        return np.array([pdev.rng().random(), pdev.rng().random()])

    device, x = make_device(count, seed=7), np.zeros(12)
    assert np.array(device.map_tasks(draw, range(6))).tolist() == expected(0, range(6))
    device.collect(lambda: pdev.rng().random())
    assert device.map(draw, x, chunk_rows=2).reshape(6, 2).tolist() == expected(1, range(6))
    assert device.map_reduce(draw, x, op=lambda a, b: b).tolist() == expected(2, [11])[0]


def test_maps_leave_the_streams_and_ids_of_steps_alone(make_device):
    def second_step(between):
        with make_device(2, seed=7) as device:
            device.collect(pdev.step_id)
            device.map_tasks(lambda _: pdev.rng().random(), between)
            return device.collect(lambda: (pdev.step_id(), pdev.rng().random()))

    with make_device(2, seed=7) as device:
        plain = device.collect(lambda: (pdev.step_id(), pdev.rng().random()), step_id=1)
    assert second_step(range(3)) == plain


def test_only_the_function_has_a_stream(make_device):
    device = make_device(1)
    with pytest.raises(pdev.FailedPreconditionError, match="an input of map_tasks"):
        device.map_tasks(abs, (number and pdev.rng().random() for number in range(2)))
    with pytest.raises(pdev.FailedPreconditionError, match="an operator"):
        device.map_reduce(len, np.ones(2), op=lambda a, b: pdev.rng().random())


@every_map
def test_a_map_can_be_timed_out_or_cancelled(make_device, call):
    device, manager = make_device(2), pdev.CancellationManager()
    with pytest.raises(pdev.DeadlineExceededError, match=r"timeout=0\.01 s"):
        getattr(device, call)(lambda x: pdev.sleep(1e6), np.ones(9), timeout=0.01)
    manager.start_cancel()
    with pytest.raises(pdev.CancelledError):
        getattr(device, call)(abs, np.ones(9), cancellation=manager)


def test_a_timeout_names_the_tasks_that_are_unfinished():
    with Simulator(2) as device, pytest.raises(pdev.DeadlineExceededError) as caught:
        device.map_tasks(pdev.sleep, [1, 1e6, 1, 1, 1e6, 1], timeout=10)
    assert caught.value.__notes__[-1] == "Unfinished in map_tasks: task 1, task 4"


def test_a_cancellation_midway_gives_no_partial_list(make_device):
    manager = pdev.CancellationManager()
    tasks = (number == 5 and manager.start_cancel() for number in itertools.count())
    with pytest.raises(pdev.CancelledError):
        make_device(2).map_tasks(str, tasks, cancellation=manager)
