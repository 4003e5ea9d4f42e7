import pytest

from device_thread import (
    CancellationManager,
    CancelledError,
    DeadlineExceededError,
    DeviceThread,
    FailedPreconditionError,
)
from device_thread.gate import Gate
from device_thread.handshake import Handshake
from tests.interleavings.explorer import FoundError, attempt, together
from tests.interleavings.schedule import DeadlockError


def run(thread, fn, *args, **options):
    thread.start_execute(fn, *args, **options)
    return thread.join()


def test_start_join_and_close(search):
    def scenario():
        with DeviceThread("worker") as thread:
            assert [run(thread, str, 1), run(thread, str, 2)] == ["1", "2"]

    search(scenario, locks=3, lines=1)


def two_starters():
    order = []

    def work(name):
        order.append(name)
        return name

    with DeviceThread("worker") as thread:
        results = together(lambda: run(thread, work, "a"), lambda: run(thread, work, "b"))
    assert results == ("a", "b")
    return "".join(order)


def test_two_starters_each_get_their_own_result(search):
    assert search(two_starters, locks=2, lines=1) == {"ab", "ba"}


def test_of_two_joiners_one_gets_the_result(search):
    def scenario():
        def join():
            return attempt(thread.join, FailedPreconditionError)

        with DeviceThread("worker") as thread:
            thread.start_execute(str, 1)
            return together(join, join)

    late = FailedPreconditionError
    assert search(scenario, locks=2, lines=1) == {("1", late), (late, "1")}


def test_a_start_that_races_with_close_is_run_or_refused(search):
    def scenario():
        thread, ran = DeviceThread("worker"), []
        result, _ = together(
            lambda: attempt(lambda: run(thread, ran.append, 1), FailedPreconditionError),
            thread.close,
        )
        return result, len(ran)

    assert search(scenario, lines=1) == {(None, 1), (FailedPreconditionError, 0)}


def test_close_wakes_a_start_that_waits_for_its_turn(search):
    def scenario():
        thread = DeviceThread("worker")
        thread.start_execute(str, 1)
        _, second = together(
            thread.close, lambda: attempt(lambda: run(thread, str, 2), FailedPreconditionError)
        )
        return thread.join(), second

    assert search(scenario, lines=1) == {("1", FailedPreconditionError)}


def test_a_join_that_times_out_can_be_repeated(search):
    def scenario():
        with DeviceThread("worker") as thread:
            thread.start_execute(str, 1)
            first = attempt(lambda: thread.join(1), DeadlineExceededError)
            assert first == "1" or thread.join() == "1"
            return first

    assert search(scenario, locks=3, lines=1) == {"1", DeadlineExceededError}


def test_a_failure_cancels_the_sibling_and_is_not_masked(search):
    def scenario():
        manager = CancellationManager()
        with DeviceThread("waiter") as waiter, DeviceThread("failer") as failer:
            waiter.start_execute(manager.wait, cancellation=manager)
            failer.start_execute(lambda: 1 / 0, cancellation=manager)
            assert attempt(failer.join, ZeroDivisionError) is ZeroDivisionError
            assert manager.is_cancelled
            return attempt(waiter.join, CancelledError)

    assert search(scenario, locks=1) == {True, CancelledError}
    search(scenario, lines=1, strict=True)


def test_a_dropped_thread_does_its_work_and_ends(search):
    def scenario():
        done = Gate()
        DeviceThread("worker").post(done.open)
        done.wait()

    search(scenario, locks=3, lines=1)


def test_a_planted_lost_wake_up_is_found(search, monkeypatch):
    real_start = Handshake.start

    def start(self, work):
        if self.work is not None:  # the join may come between this look and the lock
            vacated = Gate()
            with self._lock:
                self._waiters.append(vacated)
            vacated.wait()
        real_start(self, work)

    monkeypatch.setattr(Handshake, "start", start)
    with pytest.raises(FoundError) as found:
        search(two_starters, locks=2)
    assert isinstance(found.value.__cause__, DeadlockError)
    assert found.value.preemptions == 1
