"""Ctrl-C may land on any line of the host's path through a step."""

import dis
import functools
import itertools
import math
import sys
import threading

import pytest

import parallel_device as pdev
from parallel_device.runtime.clock import Clock
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.threads import ThreadBackend
from parallel_device.simulation import Simulator
from tests.waiting import WAYS, wait_in_every_way


@functools.cache
def with_statements(code):
    """For each line with a `with`, where the block is entered."""
    entries = ("BEFORE_WITH", "LOAD_SPECIAL")
    found = (each for each in dis.get_instructions(code) if each.opname in entries)
    return {each.positions.lineno: each.offset for each in found}


def interrupt_at(number, call, counts=lambda: True):
    """Raise at the host's line `number` within the library. Return where, if it got that far.

    Lines are numbered only while `counts()` is true.
    """
    lines, where = itertools.count(), []

    def on_line(frame, event, arg):
        # A tracer sees the line of a `with` again just before `__exit__`, where no signal can land.
        leaving = frame.f_lasti > with_statements(frame.f_code).get(frame.f_lineno, frame.f_lasti)
        # Nor can one on a bare `try:`, which lies outside the handlers of the blocks around it.
        is_bare = frame.f_code.co_code[frame.f_lasti] == dis.opmap["NOP"]
        if event == "line" and not leaving and not is_bare and counts() and next(lines) == number:
            where.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, arg):
        # Python swallows what a weak reference's callback or a dropped generator raises.
        code = frame.f_code
        is_swallowed = code.co_name in ("<lambda>", "<genexpr>")
        return on_line if stacks.is_ours(code.co_filename) and not is_swallowed else None

    before = sys.gettrace()
    try:
        sys.settrace(on_call)
        try:
            call()
        finally:
            sys.settrace(before)
    except KeyboardInterrupt:
        return where[0]
    assert not where, f"the interrupt at {where[0]} was swallowed"
    return None


def count_up(count, fail):
    count.assign_add(pdev.all_reduce(1))
    if fail and pdev.rank() == 1:
        raise KeyError


def execute(device, count):
    device.execute(count_up, count, False, cancellation=pdev.CancellationManager())


def fail(device, count):
    with pytest.raises(KeyError):
        device.execute(count_up, count, True)


def submit(device, count):
    device.submit(count_up, count, False).result()


@pytest.mark.parametrize("call", [execute, fail, submit])
@pytest.mark.parametrize("backend", [pdev.ParallelDevice, Simulator])
@pytest.mark.slow
def test_the_device_works_after_an_interrupt_on_any_line(backend, call):
    with backend(2) as device:
        count = device.variable(0)
        call(device, count)
        for number in itertools.count():
            where = interrupt_at(number, functools.partial(call, device, count))
            if where is None:
                break
            first, second = device.submit(lambda: count.value).result(timeout=20).components
            assert first == second, f"half a commit after an interrupt at {where}"
    assert number > 100


class Waiters:
    """Tells when every device of a step on real threads has parked, or polled in vain."""

    def __init__(self, monkeypatch, count):
        self._count = count
        self.reset()
        park, give_way = Clock.park, Clock.give_way
        monkeypatch.setattr(Clock, "park", lambda *args: self._arrive() or park(*args))
        monkeypatch.setattr(Clock, "give_way", lambda *args: self._arrive() or give_way(*args))

    def reset(self):
        self._events = [threading.Event() for _ in range(self._count)]
        self.are_waiting = False

    def wait(self):
        assert all(event.wait(20) for event in self._events)
        self.are_waiting = True

    def _arrive(self):
        self._events[pdev.rank()].set()


# A device that misses the stop stays in its wait for good, and so fails as a leaked thread.


def test_waiting_devices_are_freed_by_an_interrupt_on_any_line_of_a_timeout(monkeypatch):
    def time_out():
        with pytest.raises(pdev.DeadlineExceededError):
            device.execute(wait_in_every_way, math.inf, timeout=1e-9)

    def wait(backend, step):
        if step.timeout < math.inf:
            waiters.wait()
        real_wait(backend, step)
        waiters.reset()  # the lines after this one find no device waiting

    waiters, real_wait = Waiters(monkeypatch, len(WAYS) + 1), ThreadBackend.wait
    monkeypatch.setattr(ThreadBackend, "wait", wait)
    with pdev.ParallelDevice(len(WAYS) + 1, grace=None) as device:
        for number in itertools.count():
            if interrupt_at(number, time_out, lambda: waiters.are_waiting) is None:
                break
            assert device.collect(wait_in_every_way, 0) == [*WAYS, "sent"]
    assert number > 100


def test_a_submitted_step_whose_devices_wait_can_be_left_on_any_line(monkeypatch):
    def look():
        with pytest.raises(pdev.DeadlineExceededError):
            future.result(timeout=0)

    waiters, states = Waiters(monkeypatch, len(WAYS) + 1), set()
    with pdev.ParallelDevice(len(WAYS) + 1, grace=None) as device:
        for number in itertools.count():
            waiters.reset()
            manager = pdev.CancellationManager()
            future = device.submit(wait_in_every_way, math.inf, cancellation=manager)
            waiters.wait()
            where = interrupt_at(number, look)
            states.add(future.done())
            manager.start_cancel()
            assert isinstance(future.exception(timeout=20), pdev.CancelledError), where
            assert device.collect(wait_in_every_way, 0) == [*WAYS, "sent"]
            if where is None:
                break
    assert states == {False, True}  # an interrupt stops the step only once the host waits


@pytest.mark.parametrize("backend", [pdev.ParallelDevice, Simulator])
def test_no_operation_outlives_a_submitted_step_that_is_interrupted_on_any_line(backend):
    with backend(len(WAYS) + 1) as device:
        for number in itertools.count():
            if interrupt_at(number, lambda: device.submit(wait_in_every_way, 0).result()) is None:
                break
            assert device.collect(wait_in_every_way, 0) == [*WAYS, "sent"]
    assert number > 100
