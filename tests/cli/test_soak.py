import threading

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.stress.settings import Settings
from parallel_device.stress.soak import Soak


def kinds(program):
    settings = Settings.checked(3, 16, 0, False, "calls", False, None, 1000, 20)
    soak = Soak(program, settings, command="")
    soak.run(lambda done: None)
    report = soak.report()
    assert report.runs == 16
    return {failure.kind: str(failure.error) for failure in report.failures}


def step():
    pdev.send(pdev.rng().random(), (pdev.rank() + 1) % pdev.size())
    return pdev.all_reduce(pdev.recv())


def plain(device):
    return [device.execute(step) for _ in range(3)]


def queued(device):
    futures = [device.submit(step) for _ in range(3)]
    device.start_execute(step)
    return device.join(), [future.result() for future in futures]


def mapped(device):
    return device.map(np.sqrt, np.arange(1000.0), chunk_rows=100)


def retrying(device):
    try:
        return device.execute(step, step_id=0)
    except (pdev.CancelledError, pdev.DeadlineExceededError):
        return device.execute(step, step_id=0)


@pytest.mark.parametrize("program", [plain, queued, mapped, retrying])
@pytest.mark.slow
def test_a_correct_program_is_not_flagged(program):
    assert kinds(program) == {}


@pytest.mark.parametrize("error", [pdev.CancelledError, pdev.DeadlineExceededError])
def test_a_swallowed_error_is_caught(error):
    def program(device):
        try:
            return plain(device)
        except error:
            return None

    assert list(kinds(program)) == ["recovery"]


def test_a_handler_that_crashes_is_caught():
    def program(device):
        try:
            return plain(device)
        except (pdev.CancelledError, pdev.DeadlineExceededError):
            return device.recover()

    assert "recover" in kinds(program)["error"]


def test_memory_that_is_kept_is_caught_with_its_line():
    kept = []
    found = kinds(lambda device: kept.append(bytearray(50_000)))
    assert list(found) == ["memory_leak"]
    assert "test_soak.py" in found["memory_leak"]


def test_a_small_cache_that_is_still_filling_is_no_leak():
    kept = []
    assert kinds(lambda device: kept.append(bytearray(2000))) == {}


@pytest.mark.slow
def test_a_thread_that_only_a_failed_run_leaves_behind_is_caught():
    helpers = []

    def program(device):
        done = threading.Event()
        helpers.append(done)
        threading.Thread(target=done.wait, name="prefetcher").start()
        plain(device)
        helpers.pop().set()

    try:
        assert "prefetcher" in kinds(program)["thread_leak"]
    finally:
        for done in helpers:
            done.set()
