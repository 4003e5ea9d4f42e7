"""Injected failures: in pairs, and in `save` and `load`."""

import contextlib
import sys

import pytest

import parallel_device as pdev
from parallel_device.stress import explore, replay
from tests.stress.programs import CASES


def retried(call):
    while True:
        with contextlib.suppress(pdev.ParallelDeviceError):
            return call()


@pytest.mark.parametrize(("faults", "runs"), [(False, 1), (True, 3), (1, 3), (2, 7), (3, 15)])
def test_each_further_fault_comes_in_a_later_step(faults, runs):
    report = explore(
        lambda device: retried(lambda: device.collect(pdev.barrier)),
        devices=2,
        runs=1,
        faults=faults,
    )
    assert (report.ok, report.runs) == (True, runs)


def wraps(device, error):
    raise RuntimeError("training failed") from error


@pytest.mark.parametrize(
    ("handler", "kinds"),
    [
        (lambda device, error: device.recover(), ["recovery"]),
        (lambda device, error: device.execute(pdev.recv), ["recovery"]),
        (lambda device, error: sys.exit(1), []),
        (wraps, []),
    ],
    ids=["crashes", "deadlocks", "exits", "wraps"],
)
def test_a_handler_that_fails_by_itself_has_not_let_the_fault_out(handler, kinds):
    def program(device):
        try:
            device.execute(pdev.barrier)
        except pdev.ParallelDeviceError as error:
            handler(device, error)

    report = explore(program, devices=2, runs=1, faults=True)
    assert [each.kind for each in report.failures] == kinds


def test_a_bug_in_the_second_recovery_takes_two_faults():
    program = CASES["backup_spoilt_by_the_first_recovery"].buggy
    assert explore(program, devices=2, runs=1, faults=True).ok
    [failure] = explore(program, devices=2, runs=1, faults=2).failures
    assert [step[:9] for step in failure.steps] == ["in step 0", "in step 1"]
    with pytest.raises(pdev.MismatchError, match="and then another"):
        replay(program, failure.token)


@pytest.mark.parametrize("call", ["save", "load"])
def test_a_failed_save_or_load_must_not_be_swallowed(call, tmp_path):
    def program(device):
        device.save(tmp_path / "state", "old")
        with contextlib.suppress(Exception if call == "save" else KeyError):
            device.save(path=tmp_path / "state", state="new")
        with contextlib.suppress(Exception if call == "load" else KeyError):
            return device.load(tmp_path / "state")
        return "a fresh start"

    [failure] = explore(program, devices=2, runs=1, faults=True).failures
    assert failure.kind == "recovery"
    assert failure.steps[0].startswith(f"{call} at test_faults.py:")
    with pytest.raises(pdev.MismatchError, match=f"after a failure in {call} at"):
        replay(program, failure.token)


def test_a_load_fails_during_the_recovery_from_another_fault(tmp_path):
    def program(device):
        device.save(tmp_path / "state", 5)
        try:
            return device.collect(pdev.all_reduce, 0)[0] + 5
        except pdev.ParallelDeviceError:
            with contextlib.suppress(pdev.ParallelDeviceError):
                return device.load(tmp_path / "state")
        return 0

    assert explore(program, devices=2, runs=1, faults=1).ok
    assert "load at" in explore(program, devices=2, runs=1, faults=2).failures[0].steps[1]
