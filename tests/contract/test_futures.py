"""`submit`, its futures and `async_wait`. No error is dropped."""

import asyncio
import concurrent.futures as cf
import contextlib
import threading
import weakref

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import assert_mentions

shared = pytest.mark.needs("shared_memory")
live = pytest.mark.needs("shared_memory", "real_time")


def fail(text):
    raise KeyError(text)


def test_futures_work_with_wait_and_as_completed(make_device):
    device = make_device(2)
    futures = [device.submit(pdev.all_reduce, n) for n in range(20)]
    assert set(cf.as_completed(futures, 10)) == cf.wait(futures, 10).done == set(futures)
    assert [device.unpack(f.result()) for f in futures] == [[2 * n] * 2 for n in range(20)]


def test_futures_can_be_awaited(make_device):
    device = make_device(2)

    async def main():
        with pytest.raises(KeyError):
            await asyncio.wrap_future(device.submit(fail, "a"))
        return await asyncio.wrap_future(device.submit(pdev.rank))

    assert device.unpack(asyncio.run(main())) == [0, 1]


def test_a_future_stands_for_its_result_anywhere_in_the_arguments(make_device):
    device = make_device(2)
    tree, nothing = device.submit(lambda: {"x": pdev.rank()}), device.submit(lambda: None)
    for _ in range(20):
        tree = device.submit(lambda tree: {"x": tree["x"] + 1}, tree)
    results = device.collect(lambda a, *, b: (a[0]["x"], b), [tree], kwargs={"b": nothing})
    assert results == [(20, None), (21, None)]
    with pytest.raises(pdev.InvalidArgumentError, match="another ParallelDevice"):
        make_device(2).submit(len, tree)


def test_a_failure_reaches_the_steps_that_take_its_future_and_no_others(make_device):
    device = make_device(2)
    failed = device.submit(fail, "a")
    dependent, other = device.submit(abs, device.submit(abs, failed)), device.submit(pdev.step_id)
    with pytest.raises(KeyError) as caught:
        device.execute(abs, dependent)
    assert device.unpack(other.result()) == [3, 3]
    device.async_wait()
    assert caught.value is dependent.exception() is failed.exception()


def test_async_wait_raises_the_best_error_once_and_lists_the_others(make_device):
    device = make_device(2)
    for _ in range(6):
        device.submit(lambda: pdev.rank() and pdev.barrier())
    device.submit(fail, "best")
    device.submit(fail, "second")
    with pytest.raises(KeyError, match="best") as caught:
        device.async_wait()
    assert_mentions(caught.value.__notes__[-1], "step 7: KeyError", "DeadlockError", "2 more")
    device.async_wait()


@pytest.mark.parametrize("look", ["future.result()", "future.exception()"])
def test_a_retrieved_error_is_not_raised_again(make_device, look):
    device = make_device(2)
    future = device.submit(lambda: 1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        eval(look, {"future": future})  # from code that is in no module
    device.async_wait()
    assert isinstance(future.exception(), ZeroDivisionError)


@pytest.mark.parametrize("end", ["async_wait", "close"])
def test_waiting_for_a_future_does_not_retrieve_its_error(make_device, end):
    device = make_device(2)
    futures = [device.submit(fail, "a")]
    for _ in range(2):
        assert cf.wait(futures, 10, cf.FIRST_EXCEPTION).done == set(cf.as_completed(futures))
    with pytest.raises(KeyError):
        getattr(device, end)()


def test_leaving_by_an_exception_lists_the_errors_that_nobody_retrieved(make_device):
    with pytest.raises(ZeroDivisionError) as caught, make_device(2) as device:
        cf.wait([device.submit(fail, "first"), device.submit(fail, "second")])
        raise ZeroDivisionError
    assert_mentions(caught.value.__notes__[-1], "step 0", "first", "step 1", "second")


@live
def test_a_wait_that_times_out_leaves_the_step_running(make_device, release):
    device = make_device(2)
    future = device.submit(release.wait)
    for wait in future.result, future.exception, device.async_wait:
        with pytest.raises(pdev.DeadlineExceededError):
            wait(0.01)
    release.set()
    assert device.unpack(future.result()) == [True, True]


@live
def test_submit_blocks_at_the_in_flight_limit_until_there_is_room(make_device, release):
    device = make_device(1, in_flight_limit=2)
    device.submit(release.wait, 20)
    queued = device.submit(pdev.rank)
    with cf.ThreadPoolExecutor(1) as pool:
        third = pool.submit(device.submit, pdev.size)
        with pytest.raises(TimeoutError):
            third.result(0.05)
        queued.cancel()
        assert not third.result(10).done()
    release.set()


@live
def test_a_limit_of_zero_is_no_limit(make_device, release):
    device = make_device(1, in_flight_limit=0)
    futures = [device.submit(release.wait, 20) for _ in range(50)]
    assert not any(future.done() for future in futures)
    release.set()
    device.close()
    assert all(future.result() for future in futures)


@live
def test_cancel_stops_a_queued_step_and_a_manager_a_running_one(make_device):
    device, manager, begun = make_device(2), pdev.CancellationManager(), threading.Event()
    running = device.submit(lambda: begun.set() or pdev.sleep(1e6), cancellation=manager)
    queued = device.submit(fail, "never")
    dependent = device.submit(abs, queued)
    begun.wait()
    assert (running.cancel(), queued.cancel()) == (False, True)
    assert cf.wait([queued], 10).done == {queued}
    manager.start_cancel()
    for future in running, queued, dependent:
        with pytest.raises(cf.CancelledError):
            future.result()


@live
def test_a_done_callback_may_submit_but_not_block(make_device, release):
    device, seen = make_device(1), []

    def callback(future):
        for blocking in device.async_wait, device.close, lambda: device.execute(pdev.rank):
            with pytest.raises(pdev.FailedPreconditionError, match="done-callback"):
                blocking()
        seen.append(device.submit(np.logical_not, future))

    device.submit(release.wait, 20).add_done_callback(callback)
    release.set()
    device.async_wait()
    assert device.unpack(seen[0].result()) == [False]


def test_threads_that_submit_and_cancel_at_once_lose_nothing(make_device, eager_switching):
    device = make_device(2, in_flight_limit=3)

    def drive(number):
        future = device.submit(lambda: pdev.all_reduce(number) if number % 5 else fail(number))
        if number % 3 == 0 and future.cancel():
            return True
        if number % 5 == 0:
            return future.exception().args == (number,)
        return device.collect(int, future) == [2 * number] * 2

    with cf.ThreadPoolExecutor(6) as pool:
        assert all(pool.map(drive, range(150)))


@shared
@pytest.mark.parametrize("fn", [np.negative, fail, lambda x: object()])
def test_nothing_holds_a_finished_future_or_its_arguments(make_device, no_collector, fn):
    device, x = make_device(2), np.ones(3)
    future = device.submit(abs, device.submit(fn, x))
    references = [weakref.ref(x), weakref.ref(future)]
    with contextlib.suppress(KeyError, pdev.InvalidArgumentError):
        future.result()
    device.close()
    del x, future
    assert [reference() for reference in references] == [None, None]
