"""Corners of waiting that need a hand inside the library to reach."""

import contextlib
import gc
import threading

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.rules.folding import Fold
from parallel_device.runtime.matching import meetings
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.waits import Waits
from tests.contract.arrays import LARGE
from tests.freeing import objects_in_cycles


def test_a_poll_keeps_work_that_comes_just_after_it_has_looked():
    class Overtaken(Operation):
        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            if name == "work" and value is None:
                self.work = int  # as the last member to start does, on its own thread
            return value

    operation = Overtaken(None)
    Waits(None).poll(operation)
    assert vars(operation)["work"] is int


def test_a_cancelled_wait_outlasts_the_sibling_that_writes_to_its_buffer(monkeypatch):
    def into(*args, real=Fold.into):
        writing.set()
        assert asked.wait(10)
        real(*args)
        order.append("written")

    def is_in_use(arrival, real=meetings._Arrival.is_in_use):
        asked.set()
        return real(arrival)

    def step():
        x = np.ones(LARGE)
        summing = pdev.start(pdev.all_reduce, x, out=x)
        if pdev.rank() == 0:
            return summing.wait()
        assert writing.wait(10)
        manager.start_cancel()
        try:
            return summing.wait()
        finally:
            order.append("unwound")
            asked.set()

    writing, asked, order = threading.Event(), threading.Event(), []
    manager = pdev.CancellationManager()
    monkeypatch.setattr(Fold, "into", into)
    monkeypatch.setattr(meetings._Arrival, "is_in_use", is_in_use)
    with pdev.ParallelDevice(2) as device, pytest.raises(pdev.CancelledError):
        device.execute(step, cancellation=manager)
    assert order == ["written", "unwound"]


def test_an_error_that_a_better_one_replaces_ends_outside_the_lock():
    class Cancels:
        def __del__(self):
            manager.start_cancel()

    def deadlock(held):
        pdev.recv()

    def step():
        with contextlib.suppress(pdev.DeadlockError):
            deadlock(Cancels())
        raise KeyError

    manager = pdev.CancellationManager()
    with pdev.ParallelDevice(1) as device, pytest.raises(KeyError):
        device.execute(step, cancellation=manager)


def test_a_deadlock_asks_each_collective_once_whom_it_awaits(monkeypatch):
    def awaited(arrival, real=meetings._Arrival.awaited):
        asked.append(arrival)
        return real(arrival)

    asked = []
    monkeypatch.setattr(meetings._Arrival, "awaited", awaited)
    with pdev.ParallelDevice(50) as device, pytest.raises(pdev.DeadlockError):
        device.execute(lambda: pdev.barrier() if pdev.rank() else pdev.recv())
    assert 1 <= len(asked) <= 2


@pytest.mark.parametrize("call", [pdev.barrier, pdev.recv])
def test_a_call_that_never_matched_leaves_nothing_for_the_collector(no_collector, call):
    def step():
        if pdev.rank() == 0:
            pdev.start(call)
            raise KeyError

    with pdev.ParallelDevice(2) as device:
        for _ in range(2):  # the first fills caches
            gc.collect()
            with contextlib.suppress(KeyError):
                device.execute(step)
    assert objects_in_cycles() == 0
