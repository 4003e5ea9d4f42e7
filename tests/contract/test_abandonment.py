"""Devices that are stuck in their own code, where cancellation cannot reach them."""

import queue
import threading

import pytest

import parallel_device as pdev

pytestmark = pytest.mark.needs("shared_memory")


def states(error):
    return [outcome.state for outcome in pdev.outcomes(error)]


def abandon_rank_1(device, release):
    with pytest.raises(pdev.DeadlineExceededError) as caught:
        device.collect(lambda: pdev.rank() == 1 and release.wait(), timeout=0.1)
    return caught.value


def test_a_timeout_abandons_and_replaces_only_the_stuck_thread(make_device, release):
    device = make_device(2, grace=None)
    before = device.collect(threading.current_thread)
    error = abandon_rank_1(device, release)
    assert states(error) == ["ok", "running"]
    assert "release.wait()" in "\n".join(error.__notes__)
    after = device.collect(threading.current_thread)
    assert after[0] is before[0] and after[1] is not before[1]
    assert after[1].name == "CPU:1"
    assert device.collect(lambda: pdev.all_reduce(1)) == [2, 2]


def test_the_sibling_of_a_failed_device_is_abandoned_after_the_grace(make_device, release):
    device = make_device(2, grace=0.2)
    with pytest.raises(ZeroDivisionError) as caught:
        device.collect(lambda: 1 / 0 if pdev.rank() else release.wait())
    assert states(caught.value) == ["running", "failed"]
    assert "abandoned" in "\n".join(caught.value.__notes__)
    assert device.collect(pdev.rank) == [0, 1]


def test_without_a_limit_on_grace_the_host_waits(make_device, release):
    device = make_device(2, grace=None)
    device.start_execute(lambda: 1 / 0 if pdev.rank() else release.wait())
    with pytest.raises(pdev.DeadlineExceededError):
        device.join(0.3)
    release.set()
    with pytest.raises(ZeroDivisionError) as caught:
        device.join()
    assert states(caught.value) == ["ok", "failed"]


def test_a_timeout_cuts_the_grace_short_and_keeps_the_cause(make_device, release):
    with pytest.raises(ZeroDivisionError):
        make_device(2, grace=None).collect(
            lambda: 1 / 0 if pdev.rank() else release.wait(), timeout=0.1
        )


def test_a_cancelled_step_abandons_a_stuck_device(make_device, release):
    manager = pdev.CancellationManager()
    with pytest.raises(pdev.CancelledError) as caught:
        make_device(1, grace=0.05).collect(
            lambda: (manager.start_cancel(), release.wait()), cancellation=manager
        )
    assert states(caught.value) == ["running"]


def test_an_abandoned_thread_cannot_reach_a_later_step(make_device, release):
    raised = queue.SimpleQueue()
    calls = [lambda: pdev.send("stale", 0), pdev.barrier, pdev.rank, pdev.check_cancelled]

    def stuck():
        if pdev.rank() == 1:
            release.wait()
            for call in calls:
                try:
                    raised.put(call())
                except BaseException as error:
                    raised.put(type(error))
            raise KeyError("too late to matter")

    def later():
        release.set()
        return [raised.get(timeout=10) for _ in calls] if pdev.rank() == 0 else None

    device = make_device(2)
    with pytest.raises(pdev.DeadlineExceededError):
        device.collect(stuck, timeout=0.1)
    assert device.collect(later) == [[pdev.Cancelled] * len(calls), None]


def test_close_does_not_wait_for_an_abandoned_thread(make_device, release):
    device = make_device(2)
    workers = device.collect(threading.current_thread)
    abandon_rank_1(device, release)
    device.close()
    assert [worker.is_alive() for worker in workers] == [False, True]


def test_the_initializer_runs_once_on_each_new_worker(make_device, release):
    seen = []
    device = make_device(2, initializer=lambda: seen.append(threading.current_thread()))
    first = device.collect(threading.current_thread)
    abandon_rank_1(device, release)
    second = device.collect(threading.current_thread)
    device.collect(pdev.rank)
    assert len(seen) == 3
    assert set(seen) == {*first, *second}
