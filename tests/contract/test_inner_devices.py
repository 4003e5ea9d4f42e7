"""Device code that drives another device, which its siblings drive too."""

import re
import threading

import pytest

import parallel_device as pdev

pytestmark = pytest.mark.needs("shared_memory")


@pytest.fixture
def inner():
    with pdev.ParallelDevice(2) as device:
        yield device


def test_siblings_take_turns_at_start_and_join(make_device, inner):
    def start_and_join():
        inner.start_execute(lambda rank: rank, pdev.rank())
        pdev.sleep(0.01)  # the others come to their starts meanwhile
        return inner.unpack(inner.join())

    assert make_device(3).collect(start_and_join) == [[0, 0], [1, 1], [2, 2]]


def test_a_start_waits_for_a_join_that_a_sibling_owes_from_an_earlier_step(make_device, inner):
    def join_late():
        if pdev.rank() == 0:
            pdev.sleep(0.01)
        else:
            inner.start_execute(lambda: 2)
        return int(inner.join().components[0])

    outer = make_device(2)
    outer.collect(lambda: pdev.rank() or inner.start_execute(lambda: 1))
    assert outer.collect(join_late) == [1, 2]


def test_a_collective_between_every_start_and_its_join_is_a_deadlock(make_device, inner):
    def overlap():
        if pdev.rank() == 0:
            inner.start_execute(lambda: 1)
        pdev.barrier()
        if pdev.rank() == 1:
            inner.start_execute(lambda: 1)
        pdev.all_reduce(1)
        inner.join()

    with pytest.raises(pdev.DeadlockError) as raised:
        make_device(2).execute(overlap)
    assert "CPU:0  waits for CPU:1 in all_reduce" in str(raised.value)
    assert re.search(r"CPU:1  waits for CPU:0 in start_execute.* in overlap", str(raised.value))
    assert "or use submit" in str(raised.value)
    inner.start_execute(lambda: 3)
    assert inner.unpack(inner.join()) == [3, 3]


def test_a_start_behind_a_sibling_that_returned_without_its_join_is_a_deadlock(make_device, inner):
    with pytest.raises(pdev.DeadlockError, match=r"has returned(?s:.*)or use submit"):
        make_device(2).execute(lambda: inner.start_execute(lambda: 1))


def test_a_start_that_waits_for_a_sibling_is_cancelled_when_a_third_fails(make_device, inner):
    def step():
        if pdev.rank() == 0:
            inner.start_execute(lambda: 1)
        pdev.barrier()
        if pdev.rank() == 2:
            pdev.sleep(0.01)
            raise KeyError
        if pdev.rank() == 1:
            inner.start_execute(lambda: 1)
        pdev.sleep(100)

    with pytest.raises(KeyError) as raised:
        make_device(3).execute(step)
    states = [outcome.state for outcome in pdev.outcomes(raised.value)]
    assert states == ["cancelled", "cancelled", "failed"]


def test_a_start_that_waits_for_a_sibling_is_refused_when_the_inner_device_closes(
    make_device, inner
):
    def step():
        if pdev.rank() == 0:
            inner.start_execute(lambda: 1)
        pdev.barrier()
        if pdev.rank() == 0:
            pdev.sleep(0.01)
            inner.close()
        else:
            inner.start_execute(lambda: 1)

    with pytest.raises(pdev.FailedPreconditionError, match="closed"):
        make_device(2).execute(step)


def test_a_failure_between_a_start_and_its_join_leaves_the_inner_device_usable(make_device, inner):
    def fail_in_between():
        if pdev.rank() == 0:
            inner.start_execute(lambda: 1)
        pdev.barrier()
        if pdev.rank() == 1:
            raise KeyError
        pdev.barrier()
        inner.join()

    def start_and_join():
        inner.start_execute(lambda: 2)
        return int(inner.join().components[0])

    outer = make_device(2)
    with pytest.raises(KeyError):
        outer.execute(fail_in_between)
    assert outer.collect(start_and_join) == [2, 2]


def test_a_cancelled_step_has_given_up_its_start_before_the_canceller_returns(
    make_device, inner, release
):
    def start_and_poll():
        inner.start_execute(lambda: 1)
        canceller.start()
        while True:
            pdev.check_cancelled()

    def start_and_join():
        inner.start_execute(lambda: 2)
        return inner.unpack(inner.join())

    outer, manager = make_device(1), pdev.CancellationManager()
    # The callbacks of deeper descendants run first, so this one holds up those of the step.
    child = pdev.CancellationManager(manager)
    grandchild = pdev.CancellationManager(child)
    great_grandchild = pdev.CancellationManager(grandchild)
    great_grandchild.register(release.wait)
    canceller = threading.Thread(target=manager.start_cancel)
    with pytest.raises(pdev.CancelledError):
        outer.execute(start_and_poll, cancellation=manager)
    assert outer.collect(start_and_join) == [[2, 2]]


LATE_FAILURES = pytest.mark.parametrize(
    ("count", "fail"),
    [(1, lambda: pdev.send(1, 0)), (2, lambda: pdev.rank() or None)],
    ids=["unread message", "results that disagree"],
)


@LATE_FAILURES
def test_a_step_that_fails_at_its_very_end_cancels_its_inner_step(
    make_device, inner, release, count, fail
):
    def wait_and_check():
        release.wait()
        pdev.check_cancelled()

    def submit_and_fail():
        if pdev.rank() == 0:
            futures.append(inner.submit(wait_and_check))
        return fail()

    futures = []
    with pytest.raises(pdev.MismatchError):
        make_device(count).execute(submit_and_fail)
    release.set()
    with pytest.raises(pdev.CancelledError):
        futures[0].result()


@LATE_FAILURES
def test_a_step_that_fails_at_its_very_end_gives_up_its_start(make_device, inner, count, fail):
    def start_and_fail():
        if pdev.rank() == 0:
            inner.start_execute(lambda: 1)
        return fail()

    with pytest.raises(pdev.MismatchError):
        make_device(count).execute(start_and_fail)
    with pytest.raises(pdev.FailedPreconditionError, match="nothing to join"):
        inner.join()


def test_device_code_can_cancel_a_step_between_its_start_and_its_join(make_device):
    def poll():
        while True:
            pdev.check_cancelled()

    def start_and_cancel():
        manager = pdev.CancellationManager()
        inner.start_execute(poll, cancellation=manager)
        manager.start_cancel()
        with pytest.raises(pdev.CancelledError):
            inner.join()

    inner = make_device(2)
    make_device(1).execute(start_and_cancel)
