"""Submitted steps, in which the driver thread races with the host."""

import pytest

import parallel_device as pdev
from device_thread import CancelledError, FailedPreconditionError
from tests.interleavings import schedule
from tests.interleavings.explorer import attempt, together


def open_device(**options):
    """One device, whose driver has started."""
    with schedule.unsearched():
        device = pdev.ParallelDevice(1, seed=0, blas_threads=None, grace=None, **options)
        device.submit(list).result()
    return device


def close(device):
    with schedule.unsearched():
        device.close()  # which raises any error that nobody has retrieved


@pytest.mark.parametrize("limit", [1, 2])
def test_two_submitted_steps_run_in_order(search, limit):
    def scenario():
        device, ran = open_device(in_flight_limit=limit), []
        first, second = device.submit(ran.append, "a"), device.submit(ran.append, "b")
        second.result()
        assert first.done()
        assert ran == ["a", "b"]
        close(device)

    search(scenario, lines=1, strict=True)


def test_a_failure_reaches_the_step_that_takes_its_future(search):
    def scenario():
        device = open_device()
        failing = device.submit(lambda: 1 / 0)
        assert device.submit(str, failing).exception() is failing.exception()
        assert isinstance(failing.exception(), ZeroDivisionError)
        close(device)

    search(scenario, lines=1, strict=True)


def test_a_step_is_either_cancelled_or_run_and_holds_up_nobody(search):
    def scenario():
        device, ran = open_device(), []
        future = device.submit(ran.append, "a")
        cancelled = future.cancel()
        device.collect(ran.append, "b")
        assert future.done()
        close(device)
        return cancelled, "".join(ran)

    assert search(scenario, lines=1, strict=True) == {(True, "b"), (False, "ab")}


def test_close_waits_for_a_submitted_step_and_raises_its_error(search):
    def scenario():
        device = open_device()
        future = device.submit(lambda: 1 / 0)
        assert attempt(device.close, ZeroDivisionError) is ZeroDivisionError
        assert future.done()

    search(scenario, lines=1, strict=True)


def test_a_submit_that_races_with_close_is_run_or_refused(search):
    def scenario():
        device, ran = open_device(), []

        def submit():
            device.submit(ran.append, 1)

        outcome, _ = together(lambda: attempt(submit, FailedPreconditionError), device.close)
        return outcome, len(ran)

    assert search(scenario, lines=1, strict=True) == {(None, 1), (FailedPreconditionError, 0)}


def test_an_error_in_the_with_block_ends_a_submitted_step_at_any_stage(search):
    def scenario():
        with pytest.raises(KeyError), open_device() as device:
            future = device.submit(pdev.sleep, float("inf"))
            raise KeyError
        assert attempt(future.result, CancelledError) is CancelledError
        return future.cancelled()

    assert search(scenario, lines=1, strict=True) == {False, True}
