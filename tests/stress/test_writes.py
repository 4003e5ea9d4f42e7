"""Writes that get past a read-only flag are found, even if every schedule gives one result."""

import contextlib

import numpy as np
import pytest
import scipy.linalg

import parallel_device as pdev
from parallel_device.stress import explore, replay, writes


def add_at(x):
    np.add.at(x, [0], 1)


def overwrite(x):
    scipy.linalg.solve_triangular(2 * np.eye(3), x, overwrite_b=True)


def to_a_result(device, write):
    device.execute(lambda: write(pdev.all_reduce(np.ones(3))))


def to_a_started_result(device, write):
    device.execute(lambda: write(pdev.start(pdev.broadcast, {"w": np.ones(3)}).wait()["w"]))


def to_a_plain_argument(device, write):
    device.execute(lambda _, x: write(x), 0, np.ones(3))


def to_a_component(device, write):
    device.execute(lambda p: write(p["w"]), kwargs={"p": device.replicate({"w": np.ones(3)})})


def to_a_captured_tensor(device, write):
    weights = device.replicate(np.ones(3))
    device.execute(lambda: write(np.asarray(weights)))


def to_a_variable(device, write):
    weights = device.variable(np.ones(3))
    device.execute(lambda: write(weights.value))


TARGETS = {
    to_a_result: "the result of all_reduce at test_writes.py:",
    to_a_started_result: 'the result["w"] of broadcast at test_writes.py:',
    to_a_plain_argument: "args[1]",
    to_a_component: 'kwargs["p"]["w"]',
    to_a_captured_tensor: "a replicated tensor",
    to_a_variable: "a variable's value",
}


def check_that_it_is_found_and_that_a_copy_mends_it(target, write):
    def program(device):
        target(device, write)

    [failure] = explore(program, devices=2, runs=3).failures
    assert (failure.kind, failure.confirmed) == ("shared_write", True)
    text = str(failure.error)
    assert text.startswith("a read-only float64[3] was changed during step 0 at test_writes.py:")
    assert f"in {target.__name__}. It belongs to {TARGETS[target]}" in text
    with pytest.raises(pdev.FailedPreconditionError, match=r"give them a \.copy\(\)"):
        replay(program, failure.token)
    assert explore(lambda device: target(device, lambda x: write(x.copy())), devices=2, runs=3).ok


@pytest.mark.parametrize("write", [add_at, overwrite])
@pytest.mark.parametrize("target", TARGETS)
def test_a_write_is_found_and_a_copy_mends_it(target, write):
    check_that_it_is_found_and_that_a_copy_mends_it(target, write)


@pytest.mark.parametrize("length", [3, 100_000], ids=["at once", "on a second look"])
def test_the_device_and_its_calls_around_the_write_are_named(length):
    def step(x):
        pdev.barrier()
        if pdev.rank() == 1:
            add_at(x)
        pdev.all_reduce(1)

    [failure] = explore(lambda d: d.execute(step, np.ones(length)), devices=3, runs=2).failures
    line = step.__code__.co_firstlineno
    assert (
        f"CPU:1 changed it between barrier at test_writes.py:{line + 1} in step and all_reduce at "
        f"test_writes.py:{line + 4} in step."
    ) in str(failure.error)


@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize(("name", "has_out"), [("x", {0, 1}), ("x", {1}), ("out", {0, 1})])
def test_filling_out_does_not_hide_a_change_to_a_lent_buffer(name, has_out, writer):
    def step():
        lent = {"x": np.ones(2), "out": np.zeros(2) if pdev.rank() in has_out else None}
        summing = pdev.start(pdev.all_reduce, **lent)
        lent[name] += pdev.rank() == writer
        pdev.barrier()
        summing.wait()

    [failure] = explore(lambda device: device.execute(step), devices=2, exhaustive=True).failures
    assert str(failure.error).startswith(f"{name} was changed before the wait for all_reduce")


@pytest.mark.parametrize("name", ["x", "out"])
def test_a_change_to_a_lent_buffer_is_found_even_if_its_error_is_caught(name):
    def step():
        lent = {"x": np.ones(2), "out": np.zeros(2)}
        summing = pdev.start(pdev.all_reduce, **lent)
        pdev.barrier()
        lent[name] += pdev.rank()
        summing.wait()

    def program(device):
        with contextlib.suppress(pdev.FailedPreconditionError):
            device.execute(step)

    [failure] = explore(program, devices=2, runs=2).failures
    assert failure.kind == "shared_write"
    assert str(failure.error).startswith(f"{name} was changed before the wait for all_reduce")
    assert "CPU:1 changed it between that line and test_writes.py:" in str(failure.error)


def test_a_write_is_blamed_for_the_error_that_follows_it():
    def step(x):
        overwrite(x)
        assert x[0] == 1

    [failure] = explore(lambda device: device.execute(step, np.ones(3)), devices=2, runs=3).failures
    assert "read-only" in str(failure.error)
    assert isinstance(failure.error.__cause__, AssertionError)


def test_a_write_that_changes_something_only_once_is_found():
    shared = np.arange(3.0)

    def program(device):
        device.execute(lambda x: np.maximum.at(x, [0], 1), shared)

    assert "CPU:0 changed it between its start" in str(explore(program, devices=2, runs=3))


def test_an_array_is_checked_before_it_is_let_go(monkeypatch):
    def step():
        overwrite(pdev.all_reduce(np.ones(3)))
        for _ in range(3):
            pdev.all_reduce(np.ones(3))

    monkeypatch.setattr(writes, "WATCHED_BYTES", 50)
    assert not explore(lambda device: device.execute(step), devices=2, runs=1).ok


def test_writes_to_what_is_writable_pass():
    def buffer_and_window():
        buffer = np.zeros(3)
        return buffer, np.lib.stride_tricks.sliding_window_view(buffer, 2)

    def step(state, variable, x, cyclic):
        pdev.all_reduce(x, out=state[0])
        add_at(state[0])
        variable.assign_add(x)

    def program(device):
        x, cyclic = np.ones(3), []
        cyclic.append(cyclic)
        tensor = device.replicate(x)
        state, variable = device.create(buffer_and_window), device.variable(x)
        for _ in range(2):
            device.execute(step, state, variable, tensor, cyclic)
            x += 1
        device.map(np.negative, x, out=x)

    assert explore(program, devices=2, runs=3).failures == []


def test_a_write_to_a_tensors_source_is_allowed_by_a_copy():
    def program(device, copy):
        x = np.ones(2)
        device.execute(lambda part: x.put(pdev.rank(), 2 * part), device.split(x, copy=copy))

    [failure] = explore(lambda device: program(device, False), devices=2, runs=3).failures
    assert "make the tensor with copy=True" in str(failure.error)
    assert explore(lambda device: program(device, True), devices=2, runs=3).failures == []
