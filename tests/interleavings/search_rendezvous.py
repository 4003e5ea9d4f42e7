"""Whole steps, from the host's call to its result, on the real backend."""

from functools import partial
from types import SimpleNamespace

import pytest

import parallel_device as pdev
from device_thread import (
    CancelledError,
    DeadlineExceededError,
    DeadlockError,
    MismatchError,
)
from device_thread.handshake import Handshake
from parallel_device.host.steps import starting
from parallel_device.rules.folding import Fold
from parallel_device.runtime.clock import Clock
from parallel_device.runtime.matching.transport import Transport
from parallel_device.runtime.step import this_thread
from tests.interleavings import schedule
from tests.interleavings.explorer import FoundError, attempt, together
from tests.interleavings.steps import cancelled_meanwhile, devices, large_array, total


def two_meetings_in_a_row():
    with devices(2) as device:
        assert device.collect(lambda: pdev.all_reduce(total() + pdev.rank())) == [23, 23]


def test_two_members_meet_twice(search):
    search(two_meetings_in_a_row, locks=2, lines=1)


def test_three_members_meet(search):
    def scenario():
        with devices(3) as device:
            assert device.collect(total) == [111] * 3

    search(scenario, locks=1)
    search(scenario, lines=1, strict=True)


def test_a_meeting_races_with_a_cancellation(search):
    outcomes = search(lambda: cancelled_meanwhile(total), lines=1, strict=True)
    assert outcomes == {(11, 11), CancelledError}


def test_a_meeting_races_with_the_timeout(search):
    def scenario():
        with devices(2) as device:
            return attempt(lambda: (*device.collect(total, timeout=1),), DeadlineExceededError)

    assert search(scenario, lines=1, strict=True) == {(11, 11), DeadlineExceededError}


def divide_by_zero():
    return 1 / 0


@pytest.mark.parametrize(
    ("mine", "siblings", "error"),
    [
        pytest.param(total, list, DeadlockError, id="meeting-return"),
        pytest.param(total, divide_by_zero, ZeroDivisionError, id="meeting-failure"),
        pytest.param(pdev.recv, list, DeadlockError, id="recv-return"),
        pytest.param(lambda: pdev.send(1, 1 - pdev.rank()), list, MismatchError, id="send-return"),
    ],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_the_host_hears_why_a_sibling_never_came(search, rank, mine, siblings, error):
    def scenario():
        with devices(2) as device, pytest.raises(error):
            device.collect(lambda: mine() if pdev.rank() == rank else siblings())

    search(scenario, lines=1, strict=True)


@pytest.mark.parametrize(
    ("other", "error"), [(pdev.barrier, MismatchError), (pdev.recv, DeadlockError)]
)
def test_members_that_wait_for_different_things_are_stopped(search, other, error):
    def scenario():
        with devices(2) as device, pytest.raises(error):
            device.collect(lambda: other() if pdev.rank() else total())

    search(scenario, locks=1, strict=True)


@pytest.mark.parametrize(
    ("between", "locks", "outcome"), [(list, 2, (True, True)), (total, 1, DeadlockError)]
)
def test_a_start_waits_for_the_join_of_a_sibling(search, between, locks, outcome):
    def start_and_join(handshake):
        future = SimpleNamespace(step=SimpleNamespace(enclosing=this_thread.member))
        handshake.start(future, partial(starting.waiter_behind, "start_execute"))
        between()
        return handshake.finish(future)

    def scenario():
        with devices(2) as device:
            inner = Handshake("the inner device")
            return attempt(lambda: (*device.collect(start_and_join, inner),), DeadlockError)

    assert search(scenario, locks=locks) | search(scenario, lines=1, strict=True) == {outcome}


def large_total():
    x = large_array()
    pdev.all_reduce(x, out=x)
    assert x[0] == x[-1] == int("1" * pdev.size())


@pytest.mark.parametrize("count", [2, 3])
def test_nobody_leaves_before_the_workers_have_finished(search, workers, count):
    def scenario():
        workers.clear()
        with devices(count) as device:
            # A wake-up too many would show in a later meeting.
            totals = device.collect(lambda: (large_total(), total(), total()))
            assert totals == [(None, int("1" * count), int("1" * count))] * count
            return len(set(workers))

    assert search(scenario, lines=1, strict=count > 2) == {1, 2}


def test_a_failure_of_a_worker_reaches_the_host(search, workers, monkeypatch):
    real_into = Fold.into

    def into(fold, out, *args):
        real_into(fold, out, *args)
        if out.size > 1 and pdev.rank():
            raise MemoryError

    def scenario():
        with devices(2) as device:
            return attempt(lambda: len(device.collect(large_total)), MemoryError)

    monkeypatch.setattr(Fold, "into", into)
    assert search(scenario, locks=1) == {2, MemoryError}


def test_shared_work_races_with_a_cancellation(search, workers):
    outcomes = search(lambda: cancelled_meanwhile(large_total), lines=1, strict=True)
    assert outcomes == {(None, None), CancelledError}


@pytest.mark.parametrize("room", [0, 2])
def test_messages_arrive_in_order(search, monkeypatch, room):
    def talk():
        if pdev.rank():
            return pdev.recv(0), pdev.recv(0)
        return pdev.send("a", 1), pdev.send("b", 1)

    def scenario():
        with devices(2) as device:
            assert device.collect(talk)[1] == ("a", "b")

    monkeypatch.setattr(Transport, "buffer_messages", room)
    search(scenario, lines=1)


def test_two_hosts_take_turns(search):
    def scenario():
        with devices(1) as device:
            first, second = together(*[lambda: device.collect(pdev.step_id)] * 2)
        return *first, *second

    assert search(scenario, lines=1) == {(0, 1), (1, 0)}


def test_a_planted_lost_wake_up_is_found(search, monkeypatch):
    def park(self, wait, seconds):
        wait.gate.wait(0)  # clears what it takes for a stale wake-up
        wait.gate.park()
        return True

    monkeypatch.setattr(Clock, "park", park)
    with pytest.raises(FoundError) as found:
        search(two_meetings_in_a_row, locks=2)
    assert isinstance(found.value.__cause__, schedule.DeadlockError)
    assert found.value.preemptions == 1
