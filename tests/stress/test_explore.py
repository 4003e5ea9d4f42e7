"""Shrinking, comparing, warnings, hangs and bad input."""

import dataclasses
import itertools
import subprocess
import sys
import threading
from collections import deque
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.stress import explore
from tests.stress.programs import CASES


def test_two_devices_that_both_send_first_work_but_rely_on_buffering():
    program = CASES["both_send_first"].buggy
    with pdev.ParallelDevice(2) as device:
        assert np.array_equal(program(device), [[1], [1]])
    assert [each.kind for each in explore(program, devices=2, runs=10).failures] == ["buffering"]


@pytest.mark.parametrize("seed", range(5))
def test_a_lost_update_shrinks_to_two_devices_and_one_switch(seed):
    report = explore(CASES["lost_update"].buggy, devices=4, preempt="lines", runs=30, seed=seed)
    [failure] = report.failures
    [step] = failure.steps
    assert failure.devices == 2
    assert "total[0] = before + 1" in step


@dataclasses.dataclass
class Record:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value


class Slotted:
    __slots__ = ("value",)
    __init__ = Plain.__init__


WRAPPERS = {
    "float": lambda device, x: x,
    "tree": lambda device, x: {"a": [(np.array([x, np.nan]),)]},
    "tensor": lambda device, x: device.pack([0.0, x]),
    "dataclass": lambda device, x: Record(np.full(2, x)),
    "object": lambda device, x: Plain(np.full(2, x)),
    "slots": lambda device, x: Slotted(np.full(2, x)),
    "namespace": lambda device, x: SimpleNamespace(a=np.full(2, x)),
    "deque": lambda device, x: deque([np.full(2, x)]),
    "decimal": lambda device, x: Decimal(x),
    "ragged": lambda device, x: np.array([np.full(2, x), np.ones(3)], object),
    "mask": lambda device, x: np.ma.array([1.0, 2.0], mask=[x > 0, False]),
    "uncopyable": lambda device, x: [memoryview(b"a"), threading.Lock(), device, lambda: 0, x],
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_results_are_compared_by_content_and_nan_equals_nan(wrap):
    assert explore(lambda device: wrap(device, float("nan")), devices=2, runs=3).failures == []
    numbers = itertools.count(0.0)
    [failure] = explore(lambda device: wrap(device, next(numbers)), devices=2, runs=3).failures
    assert failure.kind == "nondeterminism"
    assert "two runs of one schedule" in str(failure.error)


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        ([1], [1, 2], "result was a list of length 1, and then a list of length 2"),
        ([(1,)], [[1]], "result[0] was a tuple of length 1, and then a list of length 1"),
        ({"a": 1}, {"b": 1}, "was a dict with the keys ['a'], and then a dict with the keys ['b']"),
        ({"a": None}, {"a": 1}, 'result["a"] was None, and then of type int'),
        (np.ones(1), [1.0], "result was of type ndarray, and then a list of length 1"),
        ([1], [Plain(1)], "result[0] was of type int, and then of type Plain"),
        (Plain([]), Plain(()), "was a list of length 0, and then a tuple of length 0"),
        (np.array([[], 1], object), np.array([[]], object), "of length 2, and then a list"),
    ],
)
def test_a_difference_in_structure_is_told_in_plain_words(first, second, text):
    results = itertools.chain([first], itertools.repeat(second))
    [failure] = explore(lambda device: next(results), devices=1, runs=1).failures
    assert text in str(failure.error)


@pytest.mark.parametrize(("label", "warnings"), [(None, 1), ("meant", 0)])
def test_calls_that_pair_up_from_different_lines_need_a_label(label, warnings):
    def step():
        if pdev.rank():
            return pdev.all_reduce(1, label=label)
        return pdev.all_reduce(2, label=label)

    report = explore(lambda device: device.collect(step), runs=3)
    assert report.ok
    assert ["different lines" in each for each in report.warnings] == [True] * warnings


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, threading.Condition])
def test_lines_do_not_switch_while_the_program_holds_its_own_lock(make):
    def program(device):
        state = SimpleNamespace(lock=make(), total=0)

        def add():
            state.lock.acquire()
            before = state.total
            state.total = before + 1
            state.lock.release()

        device.execute(add)
        return state.total

    assert explore(program, devices=3, runs=30, preempt="lines").failures == []


def test_a_loop_of_library_calls_is_a_hang():
    def spin():
        while True:
            pdev.barrier()

    [failure] = explore(lambda device: device.execute(spin), max_switches=200).failures
    assert failure.kind == "hang"
    assert "max_switches=200" in str(failure.error)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("while True: pdev.barrier()", ["--max-switches=200"]),
        ("threading.Event().wait()", ["--max-seconds=0.2"]),
        ("threading.Event().wait()", ["--max-seconds=0.2", "--real"]),
    ],
)
@pytest.mark.slow
def test_on_the_command_line_a_hang_names_the_flag(tmp_path, body, options):
    (tmp_path / "program.py").write_text(
        f"import threading, parallel_device as pdev\ndef step():\n    {body}\n"
        "def main(device): device.execute(step)"
    )
    command = [sys.executable, "-m", "parallel_device", "stress", tmp_path / "program.py"]
    done = subprocess.run([*command, "--devices=1", *options], capture_output=True, text=True)
    [line] = [line for line in done.stdout.splitlines() if "DeadlineExceededError: the run" in line]
    assert options[0] in line


def test_counts_are_worded_as_on_the_command_line():
    text = str(explore(lambda device: 1 / 0, devices=1, runs=1))
    assert text.startswith("FAILED: error on 1 device\n")
    assert "\n1 distinct failure in 1 run (" in text


STUCK = """
import threading
from parallel_device.stress import explore
def spin():
    while True: pass
def block():
    threading.Event().wait()
[failure] = explore(lambda device: {}, max_seconds=0.3).failures
print(failure)
"""


def test_code_that_spins_or_blocks_is_a_hang_and_the_process_still_exits():
    calls = ["spin()", "block()", "device.execute(spin)", "device.execute(block)"]
    commands = ([sys.executable, "-c", STUCK.format(call)] for call in calls)
    children = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        for child in children:
            assert child.communicate(timeout=40)[0].startswith("hang on 2")
            assert child.returncode == 0
    finally:
        for child in children:
            child.kill()


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "program": [None],
        "devices": [(), 0, "2", None, [[2]], 2.5, 10**9],
        "runs": [0, 1.5],
        "seed": [-1, "a"],
        "preempt": ["bytes"],
        "sends": ["eager", None, True, np.ones(2)],
        "exhaustive": ["no", 2],
        "faults": [-1, 1.5, "2"],
        "duration": [-1, float("nan")],
        "max_switches": [0],
        "max_seconds": [-1, "1"],
    }.items(),
)
def test_bad_input_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(pdev.InvalidArgumentError, match=name):
            explore(**{"program": len, name: value})


def test_a_race_that_also_deadlocks_with_buffers_is_not_blamed_on_buffering():
    def step():
        if pdev.rank():
            return [pdev.send(1, 0, tag=tag) for tag in "aab"]
        for source in 1, 1, 2, 2:
            pdev.recv(source, tag="a")
        return pdev.recv(tag="b"), pdev.recv(2, tag="b")

    report = explore(lambda device: device.collect(step), devices=3)
    assert [each.kind for each in report.failures] == ["deadlock"]


@pytest.mark.parametrize("name", ["one_batch_fewer", "size_then_data", "mean_of_means"])
def test_lines_never_switch_inside_the_library(name):
    assert explore(CASES[name].twin, devices=3, runs=20, preempt="lines").failures == []


@pytest.mark.parametrize("preempt", ["calls", "lines"])
def test_devices_that_share_an_inner_device_pass_under_every_schedule(preempt):
    def program(device):
        def step():
            inner.start_execute(lambda rank: rank, pdev.rank())
            started = inner.join()
            return inner.unpack(inner.execute(np.add, inner.submit(np.negative, started), 5))

        with pdev.ParallelDevice(2) as inner:
            return device.collect(step)

    explore(program, devices=3, runs=30, preempt=preempt).check()
