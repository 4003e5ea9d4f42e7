"""How the host waits for a device that device code is driving too."""

import threading

import pytest

import parallel_device as pdev
from parallel_device.host.steps import waiting


def test_a_host_that_waits_behind_a_start_goes_on_when_the_starter_fails(monkeypatch):
    def start_and_fail():
        inner.start_execute(lambda: 1)
        started.set()
        host_waits.wait()
        raise KeyError

    def announce(*args):
        host_waits.set()
        block(*args)

    started, host_waits, block = threading.Event(), threading.Event(), waiting.block
    with pdev.ParallelDevice(2) as inner, pdev.ParallelDevice(1) as outer:
        failing = outer.submit(start_and_fail)
        started.wait()
        monkeypatch.setattr(waiting, "block", announce)
        inner.start_execute(lambda: 2)
        assert inner.unpack(inner.join()) == [2, 2]
        assert isinstance(failing.exception(), KeyError)


@pytest.mark.parametrize(
    "drive",
    [
        lambda inner, *work: inner.submit(*work).result(),
        lambda inner, *work: inner.submit(*work).exception(),
        lambda inner, *work: (inner.submit(*work), inner.async_wait()),
        lambda inner, *work: (inner.start_execute(*work), inner.join()),
        lambda inner, *work: (inner.submit(*work), inner.execute(*work)),
    ],
    ids=["result", "exception", "async_wait", "join", "queued"],
)
def test_a_waiter_that_wakes_after_its_inner_step_has_ended_counts_as_cancelled(monkeypatch, drive):
    def oversleep(gate, call, seconds):
        asleep.set()
        gate.wait()  # which the inner step opens, but not the outer one's stop

    def step():
        if pdev.rank() == 0:
            return drive(inner, pdev.sleep, 1000)
        asleep.wait()
        raise KeyError

    asleep = threading.Event()
    monkeypatch.setattr(waiting, "block", oversleep)
    inner, outer = pdev.ParallelDevice(2), pdev.ParallelDevice(2)
    with inner, outer, pytest.raises(KeyError) as raised:
        outer.execute(step)
    assert [outcome.state for outcome in pdev.outcomes(raised.value)] == ["cancelled", "failed"]
