"""Ctrl-C may land on any line of the host's path through a step."""

import dis
import functools
import itertools
import sys

import pytest

import parallel_device as pdev
from parallel_device.runtime.failures import stacks
from parallel_device.simulation import Simulator


@functools.cache
def with_statements(code):
    """For each line with a `with`, where the block is entered."""
    entries = ("BEFORE_WITH", "LOAD_SPECIAL")
    found = (each for each in dis.get_instructions(code) if each.opname in entries)
    return {each.positions.lineno: each.offset for each in found}


def interrupt_at(number, call):
    """Raise at the host's line `number` within the library. Return where, if it got that far."""
    lines, where = itertools.count(), []

    def on_line(frame, event, arg):
        # A tracer sees the line of a `with` again just before `__exit__`, where no signal can land.
        leaving = frame.f_lasti > with_statements(frame.f_code).get(frame.f_lineno, frame.f_lasti)
        # Nor can one on a bare `try:`, which lies outside the handlers of the blocks around it.
        is_bare = frame.f_code.co_code[frame.f_lasti] == dis.opmap["NOP"]
        if event == "line" and not leaving and not is_bare and next(lines) == number:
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
