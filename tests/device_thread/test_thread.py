import contextlib
import contextvars
import gc
import queue
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from device_thread import (
    CancellationManager,
    CancelledError,
    DeadlineExceededError,
    DeviceThread,
    FailedPreconditionError,
    InvalidArgumentError,
)
from device_thread.gate import WOKEN_AT_ONCE
from device_thread.thread import post_each
from tests.freeing import eventually


class Data:
    pass


@pytest.fixture
def thread():
    with DeviceThread("CPU:7") as thread:
        yield thread


def run(thread, fn, *args, **options):
    thread.start_execute(fn, *args, **options)
    return thread.join()


def test_all_work_runs_on_one_named_thread(thread):
    worker = run(thread, threading.current_thread)
    assert worker is run(thread, threading.current_thread)
    assert worker.name == "CPU:7"


def test_work_runs_in_a_copy_of_the_callers_context(thread):
    variable = contextvars.ContextVar("variable")
    variable.set("host")
    assert run(thread, variable.set, "worker").old_value == "host"
    assert run(thread, variable.get) == variable.get() == "host"


@pytest.mark.parametrize("kind", [KeyError, SystemExit, KeyboardInterrupt, StopIteration])
def test_join_raises_the_works_own_exception_and_the_thread_lives_on(thread, kind):
    def fail():
        raise kind("mine")

    with pytest.raises(kind, match="mine") as caught:
        run(thread, fail)
    assert traceback.extract_tb(caught.tb)[-1].name == "fail"
    assert run(thread, pow, 2, 3) == 8


def test_a_join_that_times_out_can_be_repeated(thread, release):
    thread.start_execute(release.wait)
    with pytest.raises(DeadlineExceededError, match="CPU:7"):
        thread.join(0.01)
    release.set()
    assert thread.join() is True


def test_the_worker_cancels_the_manager_before_anybody_joins(thread):
    manager = CancellationManager()
    run(thread, list, cancellation=manager)
    assert not manager.is_cancelled
    thread.start_execute(lambda: 1 / 0, cancellation=manager)
    assert manager.wait(10)
    with pytest.raises(ZeroDivisionError):
        thread.join()


def test_a_cancelled_manager_runs_nothing(thread):
    manager, ran = CancellationManager(), []
    manager.start_cancel("too late")
    with pytest.raises(CancelledError, match="too late"):
        run(thread, ran.append, 1, cancellation=manager)
    assert ran == []


def test_each_start_is_joined_exactly_once(thread):
    thread.start_execute(str, 1)
    with pytest.raises(FailedPreconditionError, match="join"):
        thread.start_execute(str, 2)
    assert thread.join() == "1"
    with pytest.raises(FailedPreconditionError, match="nothing to join"):
        thread.join()


def test_a_start_from_another_thread_waits_for_the_join(thread):
    thread.start_execute(str, 1)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(run, thread, str, 2)
        with pytest.raises(TimeoutError):
            second.result(0.05)
        assert thread.join() == "1"
        assert second.result() == "2"


def test_many_callers_each_get_their_own_result(thread, eager_switching):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda n: run(thread, int, n), range(300))) == list(range(300))


def test_work_cannot_wait_for_its_own_thread(thread):
    for call in (thread.join, lambda: thread.start_execute(list)):
        with pytest.raises(FailedPreconditionError, match="itself"):
            run(thread, call)


def test_close_ends_the_thread_and_started_work_can_still_be_joined(thread):
    thread.start_execute(threading.current_thread)
    thread.close()
    assert not thread.join().is_alive()
    with pytest.raises(FailedPreconditionError, match="closed"):
        thread.start_execute(list)


def test_a_start_that_races_with_close_is_refused_or_runs(thread):
    closer = threading.Thread(target=thread.close)

    def close_just_before_queueing(frame, event, function):
        if event == "c_call" and function.__name__ == "append":
            closer.start()
            closer.join(0.05)

    sys.setprofile(close_just_before_queueing)
    try:
        thread.start_execute(str, 1)
    finally:
        sys.setprofile(None)
    closer.join()
    assert thread.join(10) == "1"


def test_an_exception_leaves_the_with_block_though_the_work_is_stuck(release):
    with pytest.raises(KeyError), DeviceThread("stuck") as thread:
        thread.start_execute(release.wait)
        raise KeyError


def test_a_dropped_thread_ends(no_collector):
    worker = run(DeviceThread("dropped"), threading.current_thread)
    worker.join(10)
    assert not worker.is_alive()


@pytest.mark.parametrize("fn", [lambda data: data, lambda data: 1 / 0], ids=["ok", "failed"])
def test_an_idle_thread_holds_no_data(thread, no_collector, fn):
    data, freed = Data(), threading.Event()
    weakref.finalize(data, freed.set)
    try:  # noqa: SIM105 (nothing may keep the exception)
        run(thread, fn, data, cancellation=CancellationManager())
    except ZeroDivisionError:
        pass
    del data
    assert eventually(freed.wait, 10)


def test_bad_arguments_are_named_and_start_nothing(thread):
    with pytest.raises(InvalidArgumentError, match="fn"):
        thread.start_execute(3)
    with pytest.raises(InvalidArgumentError, match="cancellation"):
        thread.start_execute(list, cancellation=True)
    with pytest.raises(InvalidArgumentError, match="timeout"):
        thread.join(float("nan"))
    assert run(thread, list) == []


def test_a_finaliser_cannot_queue_work_behind_the_end_of_a_collected_thread():
    class Owner:
        def __del__(self):
            with pytest.raises(FailedPreconditionError, match="closed") as raised:
                self.thread.start_execute(int)
            refusals.append(raised.type)

    refusals, owner = [], Owner()
    owner.cycle, owner.thread = owner, DeviceThread("CPU:0")
    del owner
    gc.collect()
    assert refusals == [FailedPreconditionError]


@pytest.fixture
def crowd():
    """So many threads that some are woken by one that was itself woken by another."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(DeviceThread(str(i))) for i in range(2 * WOKEN_AT_ONCE + 3)]


def post_reports(threads, first=int):
    """Have each thread call `first`, and then report its job's number and its own name."""

    def report(number):
        first()
        reports.put((number, int(threading.current_thread().name)))

    reports = queue.SimpleQueue()
    post_each(threads, [partial(report, number) for number in range(len(threads))])
    return reports


def have_run(reports, numbers):
    return sorted(reports.get(timeout=10) for _ in numbers) == [(n, n) for n in numbers]


@pytest.mark.parametrize("count", [1, WOKEN_AT_ONCE, WOKEN_AT_ONCE + 1, 2 * WOKEN_AT_ONCE + 3])
def test_post_each_runs_all_jobs_at_the_same_time_and_each_once_on_its_own_thread(crowd, count):
    reports = post_reports(crowd[:count], threading.Barrier(count, timeout=10).wait)
    assert have_run(reports, range(count))
    for thread in crowd:
        thread.close()
    assert reports.empty()


@pytest.mark.parametrize("busy", [1, WOKEN_AT_ONCE + 1])
def test_a_busy_thread_delays_only_those_it_is_to_wake_and_no_job_is_lost(crowd, release, busy):
    crowd[busy].post(partial(release.wait, 10))
    reports, late = post_reports(crowd), range(busy, len(crowd), WOKEN_AT_ONCE)
    assert have_run(reports, [number for number in range(len(crowd)) if number not in late])
    release.set()
    assert have_run(reports, late)


def test_a_thread_that_is_to_wake_a_closed_one_runs_its_own_job(crowd):
    crowd[-1].close()
    assert have_run(post_reports(crowd), range(len(crowd) - 1))
