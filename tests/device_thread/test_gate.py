"""Both gates behave alike. The native one is skipped if it was not compiled, except in CI."""

import importlib
import importlib.util
import math
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from device_thread.gate import Gate, PythonGate

HAS_NATIVE = importlib.util.find_spec("device_thread._gate") or "CI" in os.environ
NATIVE = pytest.param("native", marks=pytest.mark.skipif(not HAS_NATIVE, reason="not compiled"))
NOT_COMPILED = "import sys; sys.modules['device_thread._gate'] = None\n"
SHOW_KIND = "from device_thread import gate; print(gate.KIND, gate.Gate.__base__.__name__)"


@pytest.fixture(params=["python", NATIVE])
def name(request):
    return request.param


@pytest.fixture
def kind(name):
    if name == "python":
        return PythonGate
    return importlib.import_module("device_thread._gate").NativeGate


def run_with(wanted, code):
    environment = os.environ | {"PARALLEL_DEVICE_GATE": wanted}
    command, root = [sys.executable, "-c", code], Path(__file__).parents[2]
    return subprocess.run(
        command, env=environment, cwd=root, capture_output=True, text=True, timeout=30
    )


def finishes(*functions):
    """Whether they all return. Each runs on a daemon, so a lost wake-up cannot hang the tests."""
    threads = [threading.Thread(target=function, daemon=True) for function in functions]
    deadline = time.monotonic() + 30
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("opens", [1, 3])
def test_opens_before_the_wait_are_remembered_once(kind, opens):
    gate = kind()
    for wait in gate.park, lambda: gate.try_for(0), lambda: gate.try_for(10):
        for _ in range(opens):
            gate.open()
        assert finishes(wait)
        assert gate.try_for(0) is False


def test_opening_does_not_swallow_the_error_of_a_signal_handler(kind):
    def handler(frame, event, argument):
        if event == "c_return":  # Python runs handlers as a call into C returns
            raise RuntimeError("the handler's")

    gate = kind()
    with pytest.raises(RuntimeError, match="the handler's"):
        sys.setprofile(handler)  # which is unset once it has raised
        gate.open()
    assert gate.try_for(0) is True


@pytest.mark.parametrize("seconds", [0, -1, -1e-6, -math.inf, 1e-9, 0.005])
def test_a_shut_gate_times_out_and_still_works(kind, seconds):
    gate, start = kind(), time.monotonic()
    assert gate.try_for(seconds) is False
    assert time.monotonic() - start >= seconds / 2
    gate.open()
    assert gate.try_for(seconds) is True


@pytest.mark.parametrize("seconds", [2**31, 2**32 / 1e6, threading.TIMEOUT_MAX, math.inf])
def test_a_huge_limit_lasts_until_the_gate_opens(kind, seconds):
    gate = kind()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(gate.try_for, seconds)
        with pytest.raises(TimeoutError):
            waiting.result(0.005)
        gate.open()
        assert waiting.result(10) is True


@pytest.mark.parametrize("seconds", [1e300, math.inf])
def test_wait_takes_any_limit_on_any_thread(seconds):
    gate = Gate()
    gate.open()
    assert gate.wait(seconds)
    assert not gate.wait(0.001)
    gate.open()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(gate.wait, seconds).result(10)


@pytest.mark.parametrize("limit", [None, 1e-6], ids=["parked", "timing out"])
def test_ping_pong_neither_loses_nor_invents_a_wake_up(kind, eager_switching, limit):
    def play(me):
        for _ in range(2000):
            if limit is None:
                gates[me].park()
            else:
                while not gates[me].try_for(limit):
                    pass
            turns.append(me)
            gates[1 - me].open()

    gates, turns = [kind(), kind()], []
    gates[0].open()
    assert finishes(lambda: play(0), lambda: play(1))
    assert turns == [0, 1] * 2000


def test_the_waiter_hears_the_last_of_many_openers(kind, eager_switching):
    def post():
        for _ in range(500):
            posted.append(None)
            gate.open()

    def wait():
        while len(posted) < 8 * 500:
            gate.park()

    gate, posted = kind(), []
    assert finishes(wait, *[post] * 8)
    gate.try_for(0)
    assert not gate.try_for(0)


def test_a_parked_thread_uses_no_cpu(kind):
    def park():
        start = time.thread_time()
        parking.set()
        gate.park()
        return time.thread_time() - start

    gate, parking = kind(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        parked = pool.submit(park)
        assert parking.wait(10)
        with pytest.raises(TimeoutError):
            parked.result(0.15)
        gate.open()
        assert parked.result(10) < 0.03


FORK = """
import os, signal
from device_thread import DeviceThread, gate

def work():
    with DeviceThread("CPU:0") as thread:
        for number in range(50):
            thread.start_execute(int, number)
            assert thread.join() == number

with DeviceThread("parked during the fork"):
    work()
    if not os.fork():
        signal.alarm(20)
        work()
        os._exit(0)
print(gate.Gate.__base__.__name__, os.wait()[1])
"""


def test_the_gate_that_the_environment_names_is_used_and_works_after_a_fork(name, kind):
    done = run_with(name, FORK)
    assert done.stdout == f"{kind.__name__} 0\n", done.stderr


@pytest.mark.skipif(not HAS_NATIVE, reason="not compiled")
def test_the_native_gate_is_the_default():
    assert run_with("", SHOW_KIND).stdout == "native NativeGate\n"


def test_a_missing_native_gate_is_an_error_only_if_it_was_asked_for():
    assert run_with("", NOT_COMPILED + SHOW_KIND).stdout == "Python PythonGate\n"
    assert "that gate was not compiled" in run_with("native", NOT_COMPILED + SHOW_KIND).stderr


def test_an_unknown_gate_is_refused():
    refusal = "InvalidArgumentError: PARALLEL_DEVICE_GATE must be native or python, not 'fast'"
    assert refusal in run_with("fast", SHOW_KIND).stderr
