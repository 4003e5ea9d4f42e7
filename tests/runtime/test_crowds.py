"""Steps with more devices than are woken at once, and with waits that a return leaves hopeless."""

import threading

import numpy as np
import pytest

import parallel_device as pdev
from device_thread.gate import WOKEN_AT_ONCE, Gate
from parallel_device.runtime.clock import CrowdedClock, Wait
from parallel_device.runtime.matching.mailboxes import Receive
from parallel_device.runtime.step import Step, this_thread
from tests.contract.arrays import LARGE

CROWD = 2 * WOKEN_AT_ONCE + 3
BYSTANDER = CROWD - 1
OTHERS = list(range(BYSTANDER))


@pytest.fixture
def device():
    with pdev.ParallelDevice(CROWD) as device:
        yield device


@pytest.fixture
def once(monkeypatch):
    """Lets device code go on once so many of its siblings are parked, and so many have returned."""

    def announcing(real):
        def method(*args):
            result = real(*args)
            with changed:
                changed.notify_all()
            return result

        return method

    def once(parked, returned):
        def is_time():
            return step.stopped or (len(step._parked) >= parked and len(step.returned) >= returned)

        step = this_thread.member.step
        with changed:
            assert changed.wait_for(is_time, 10)

    changed = threading.Condition()
    monkeypatch.setattr(Step, "_enter", announcing(Step._enter))
    monkeypatch.setattr(Step, "_finish", announcing(Step._finish))
    return once


def until_stopped():
    """Keep the step from seeing a deadlock merely because all its devices are blocked."""
    pdev.sleep(3600)


def test_a_crowd_gets_through_collectives_and_messages(device, eager_switching):
    def step():
        rank, totals = pdev.rank(), []
        for number in range(5):
            started = pdev.start(pdev.all_reduce, rank)
            pdev.send(number, (rank + 1) % CROWD)
            totals.append(pdev.all_reduce(pdev.recv()) + started.wait())
        return totals, pdev.all_reduce(large)[-1]

    large = np.ones(LARGE // 8)
    totals = [number * CROWD + sum(range(CROWD)) for number in range(5)]
    assert device.collect(step, timeout=10) == [(totals, CROWD)] * CROWD


def test_those_who_are_woken_first_need_not_wait_again_for_the_rest_to_wake(device):
    everybody = threading.Barrier(CROWD, timeout=10)
    assert sorted(device.collect(lambda: pdev.barrier() or everybody.wait())) == [*range(CROWD)]


def test_a_failure_wakes_the_whole_crowd_however_it_waits(device, once):
    def step():
        if pdev.rank() == BYSTANDER:
            once(parked=CROWD - 1, returned=0)
            raise KeyError
        try:
            [pdev.barrier, pdev.recv, until_stopped][pdev.rank() % 3]()
        finally:
            unwound.append(pdev.rank())

    unwound = []
    with pytest.raises(KeyError):
        device.execute(step, timeout=10)
    assert sorted(unwound) == OTHERS
    assert device.collect(pdev.all_reduce, 1) == [CROWD] * CROWD


def test_a_crowded_clock_wakes_a_few_and_each_of_them_the_next_in_line():
    clock = CrowdedClock()
    waits = [Wait(None, [None], clock, Gate()) for _ in range(CROWD)]
    for wait in waits:
        clock.wake(wait)
    for place, wait in enumerate(waits):
        assert not any(later.gate.wait(0) for later in waits[place + WOKEN_AT_ONCE :])
        assert clock.park(wait, 0)


def test_those_that_are_woken_as_their_time_runs_out_hold_up_nobody():
    clock = CrowdedClock()
    for _ in range(CROWD):
        late = Wait(None, [None], clock, Gate())
        assert not clock.park(late, 0)
        clock.wake(late)
    wait = Wait(None, [None], clock, Gate())
    clock.wake(wait)
    assert clock.park(wait, 0)


def by_wait_any():
    pdev.wait_any([pdev.start(pdev.recv, source) for source in (1, 0, 2)])


# Ways for the devices from 3 on to wait for those below 3.
WAITS = {
    "collective": lambda: pdev.barrier(over=OTHERS),
    "named": lambda: pdev.recv(pdev.rank() % 3),
    "any source": lambda: pdev.recv(over=[0, pdev.rank(), 1, 2]),
    "wait_any": by_wait_any,
}


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), None], ids=["up", "down", "beforehand"])
@pytest.mark.parametrize("way", WAITS)
def test_waiting_for_those_who_return_is_a_deadlock_while_another_runs(device, once, way, order):
    def step():
        rank = pdev.rank()
        if rank == BYSTANDER:
            until_stopped()
        elif rank >= 3:
            once(parked=0, returned=0 if order else 3)
            WAITS[way]()
        elif order:
            once(parked=CROWD - 3, returned=order.index(rank))

    with pytest.raises(pdev.DeadlockError, match="returned"):
        device.execute(step, timeout=10)


def test_a_members_return_is_noticed_after_that_of_a_device_outside_the_group(device, once):
    def step():
        rank = pdev.rank()
        if rank == BYSTANDER:
            until_stopped()
        elif rank < 2:
            once(parked=CROWD - 2, returned=rank)
        else:
            pdev.barrier(over=OTHERS[1:])

    with pytest.raises(pdev.DeadlockError, match="returned"):
        device.execute(step, timeout=10)


@pytest.mark.parametrize("way", ["any source", "wait_any"])
def test_a_wait_goes_on_while_one_sender_is_left(device, once, way):
    def step():
        rank = pdev.rank()
        if rank >= 3 and way == "any source":
            return pdev.recv()
        if rank >= 3:
            receives = [pdev.start(pdev.recv, source) for source in range(3)]
            found = receives.pop(pdev.wait_any(receives)).wait()
            assert all(receive.cancel() for receive in receives)
            return found
        once(parked=CROWD - 3, returned=rank)
        for to in range(3, CROWD) if rank == 2 else ():
            pdev.send("late", to)
        return None

    assert device.collect(step, timeout=10)[3:] == ["late"] * (CROWD - 3)


def test_a_second_wait_for_any_source_still_hears_that_all_senders_have_returned(once):
    def step():
        rank, group = pdev.rank(), [0, 1, 2]
        if rank == 0:
            pdev.recv(over=group)
            received.set()
            pdev.recv(over=group)
        elif rank == 1:
            once(parked=0, returned=1)
            pdev.send("only one", 0, over=group)
            once(parked=0, returned=2)
        elif rank == 2:
            once(parked=0, returned=3)
        elif rank == 5:
            until_stopped()
        else:  # two outsiders return, one during each wait
            assert rank == 3 or received.wait(10)
            once(parked=2, returned=0)

    received = threading.Event()
    with pdev.ParallelDevice(6) as device, pytest.raises(pdev.DeadlockError):
        device.execute(step, timeout=10)


def test_a_return_asks_few_of_those_who_wait_for_any_source(device, once, monkeypatch):
    def hopes(receive, returned, real=Receive.hopes):
        asked.append(None)
        return real(receive, returned)

    def step():
        rank = pdev.rank()
        if rank:
            pdev.recv()
        once(parked=CROWD - 1 - rank, returned=rank)
        if rank < BYSTANDER:
            pdev.send(0, rank + 1)

    asked = []
    monkeypatch.setattr(Receive, "hopes", hopes)
    device.execute(step, timeout=10)
    assert CROWD <= len(asked) < 8 * CROWD


def test_many_who_wait_for_any_source_share_one_line_of_the_deadlock(device):
    with pytest.raises(pdev.DeadlockError) as raised:
        device.execute(lambda: pdev.recv() if pdev.rank() < 30 else None)
    title, waiting, returned, _ = str(raised.value).splitlines()
    assert title == f"CPU:30-{CROWD - 1} have returned, so CPU:0-29 would wait for ever"
    expected = f"CPU:0-29 waits for any other of CPU:0-{CROWD - 1} in recv(tag=0)"
    assert waiting.split()[:9] == expected.split()
    assert returned.split()[:2] == [f"CPU:30-{CROWD - 1}", "returned"]


def test_those_who_wait_for_any_source_in_different_groups_keep_their_own_lines():
    with (
        pdev.ParallelDevice({"dp": 2, "tp": 10}) as device,
        pytest.raises(pdev.DeadlockError, match=r"CPU:10-19 .* other of CPU:10-19 in") as raised,
    ):
        device.execute(lambda: pdev.recv(over="tp"))
    raised.match(r"CPU:0-9 +waits for any other of CPU:0-9 in")
