"""Steps form one sequence, and can be run in two halves."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import parallel_device as pdev

live = pytest.mark.needs("shared_memory", "real_time")


def test_start_and_join_are_execute_in_two_halves(make_device):
    device = make_device(2)
    device.start_execute(lambda x, *, y: pdev.all_reduce(x) + y, device.device_ids, kwargs={"y": 5})
    assert device.unpack(device.join()) == [6, 6]


def test_join_raises_the_devices_own_error_once(make_device):
    device = make_device(2)
    device.start_execute(lambda: pdev.all_reduce(1 / pdev.rank()))
    with pytest.raises(ZeroDivisionError) as caught:
        device.join()
    assert [outcome.state for outcome in pdev.outcomes(caught.value)] == ["failed", "cancelled"]
    device.close()


def test_each_start_is_joined_exactly_once(make_device):
    device = make_device(2)
    device.start_execute(pdev.rank)
    with pytest.raises(pdev.FailedPreconditionError, match="join"):
        device.start_execute(pdev.size)
    assert device.unpack(device.join()) == [0, 1]
    with pytest.raises(pdev.FailedPreconditionError, match="nothing to join"):
        device.join()


def test_a_started_step_has_its_timeout(make_device):
    device = make_device(2)
    device.start_execute(pdev.sleep, 1e6, timeout=0.02)
    with pytest.raises(pdev.DeadlineExceededError, match="timeout"):
        device.join()


def test_step_ids_count_started_and_failed_steps_but_not_given_ones(make_device):
    device = make_device(1)
    device.start_execute(pdev.step_id)
    assert device.collect(pdev.step_id) == [1]
    assert device.unpack(device.join()) == [0]
    with pytest.raises(ZeroDivisionError):
        device.collect(lambda: 1 / 0)
    assert device.collect(pdev.step_id, step_id=70) == [70]
    assert device.collect(pdev.step_id) == [3]


@live
def test_one_host_drives_two_devices_that_wait_for_each_other(make_device):
    devices, everybody = [make_device(2), make_device(2)], threading.Barrier(4)
    for device in devices:
        device.start_execute(everybody.wait, 10)
    arrivals = [number for device in devices for number in device.unpack(device.join())]
    assert sorted(arrivals) == [0, 1, 2, 3]


@pytest.mark.needs("shared_memory")
def test_a_join_that_times_out_can_be_repeated(make_device, release):
    device = make_device(2)
    device.start_execute(release.wait)
    with pytest.raises(pdev.DeadlineExceededError):
        device.join(0.01)
    release.set()
    assert device.unpack(device.join()) == [True, True]


@pytest.mark.needs("shared_memory")
def test_a_start_from_another_thread_waits_for_the_join(make_device):
    device = make_device(1)
    device.start_execute(lambda: 1)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(device.start_execute, lambda: 2)
        with pytest.raises(TimeoutError):
            second.result(0.05)
        assert device.unpack(device.join()) == [1]
    assert device.unpack(device.join()) == [2]


def test_steps_from_many_threads_neither_mix_nor_fail_each_other(make_device, eager_switching):
    device = make_device(3)

    def step(number):
        if number % 5 == 0 and pdev.rank() == 1:
            raise KeyError(number)
        return pdev.all_reduce(number)

    def drive(number):
        try:
            if number % 2:
                return device.collect(step, number)
            device.start_execute(step, number)
            return device.unpack(device.join())
        except KeyError as error:
            return error.args[0]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(drive, range(60))) == [[3 * n] * 3 if n % 5 else n for n in range(60)]


@pytest.mark.needs("shared_memory")
def test_a_step_begins_after_the_one_before_has_ended_everywhere(make_device, eager_switching):
    device, log = make_device(3), []

    def step():
        pdev.sleep(0.001 * pdev.rank())
        log.append(pdev.step_id())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(device.collect, [step] * 20))
    assert log == [number for number in range(20) for _ in range(3)]


def test_a_timeout_starts_when_the_step_begins(make_device):
    device = make_device(1)
    device.start_execute(pdev.sleep, 0.6)
    assert device.collect(pdev.rank, timeout=0.5) == [0]
    device.join()


@pytest.mark.needs("shared_memory")
def test_a_step_that_waits_for_its_turn_can_be_cancelled(make_device, release):
    device, manager = make_device(1), pdev.CancellationManager()
    device.start_execute(release.wait, 20)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(device.collect, lambda: 1 / 0, cancellation=manager)
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        manager.start_cancel()
        assert isinstance(waiting.exception(10), pdev.CancelledError)
    release.set()


@pytest.mark.needs("shared_memory")
def test_a_cancellation_under_way_is_not_missed_by_a_step_that_queues(make_device, release):
    device, manager, marked = make_device(1), pdev.CancellationManager(), threading.Event()
    # The callbacks of descendants run first, so this one holds up the news to the step.
    child = pdev.CancellationManager(manager)
    grandchild = pdev.CancellationManager(child)
    grandchild.register(lambda: (marked.set(), release.wait()))
    canceller = threading.Thread(target=manager.start_cancel)

    def cancel_on_entering_the_queue(frame, event, _):
        if event == "call" and frame.f_code.co_name == "enter":
            canceller.start()
            marked.wait()

    device.start_execute(release.wait, 10)
    sys.setprofile(cancel_on_entering_the_queue)
    try:
        with pytest.raises(pdev.CancelledError):
            device.collect(pdev.rank, cancellation=manager)
    finally:
        sys.setprofile(None)
        release.set()
    assert device.unpack(device.join()) == [True]
