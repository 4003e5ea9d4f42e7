"""The pytest plugin, as it is installed, with pytest run inside pytest."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import pytest_parallel_device

from parallel_device.stress import pytest_hooks

HEAD = """
import threading
import pytest
import parallel_device as pdev

def first_to_arrive():
    if pdev.rank():
        pdev.send(pdev.rank(), 0)
        return None
    return [pdev.recv() for _ in range(1, pdev.size())][0]
"""

RACE = """
class TestRace:
    @pytest.mark.parametrize("text", ["it's $HOME :: [x]", "plain"])
    @pytest.mark.devices(2, 3)
    @pytest.mark.stress(runs=20)
    def test_order(self, pdev_device, text, tmp_path):
        first = pdev_device.collect(first_to_arrive)[0]
        assert first == 1 or text == "plain"
"""


@pytest.fixture
def shell(tmp_path):
    """Runs a command line in a folder of its own, and returns its status and output."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment["PATH"] = sysconfig.get_path("scripts") + os.pathsep + environment["PATH"]
    environment |= {"COLUMNS": "300", "PYTHONDONTWRITEBYTECODE": "1", "PY_COLORS": "0"}

    def run(command, tests=None):
        if tests is not None:
            (tmp_path / "test_it.py").write_text(HEAD + tests)
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    return run


def outcomes(output):
    """From the lines of `pytest -v`."""
    return dict(re.findall(r"(?m)^test_it.py::test_(\S+) ([A-Z]+)", output))


def test_the_installed_copy_is_up_to_date():
    installed, source = (Path(m.__file__) for m in (pytest_parallel_device, pytest_hooks))
    assert installed.read_text() == source.read_text(), f"{sys.executable} -m pip install -e ."


def test_a_project_that_does_not_use_it_imports_nothing_and_keeps_its_own_marks(shell, tmp_path):
    (tmp_path / "test_other.py").write_text("""
import sys, pytest

@pytest.mark.stress(minutes=3)
@pytest.mark.devices("phone")
def test_other():
    assert "pytest_parallel_device" in sys.modules
    assert not {"numpy", "parallel_device", "device_thread"} & set(sys.modules)
""")
    status, output = shell("pytest --strict-markers")
    assert status == 0, output


def test_marks_fixtures_and_outcomes(shell):
    _, output = shell(
        "pytest -v --strict-markers --tb=short",
        """
seen = []

def test_default(pdev_device):
    assert type(pdev_device) is pdev.ParallelDevice and len(pdev_device) == 2

@pytest.mark.devices(3, {"dp": 2, "tp": 2})
def test_counts(pdev_device):
    seen.append(len(pdev_device))

@pytest.mark.stress(runs=5, devices=(5, 6))
def test_runs(pdev_device):
    seen.append(len(pdev_device))

def test_seen():
    assert seen[:2] == [3, 4] and seen.count(5) >= 5 and seen.count(6) >= 5

def test_assert(pdev_device):
    def step():
        assert [pdev.rank(), 7] == [0, 7]
        pdev.barrier()
    pdev_device.execute(step)

@pytest.mark.stress(runs=20, devices=3)
def test_result(pdev_device):
    return pdev_device.collect(first_to_arrive)

@pytest.mark.stress(runs=3)
def test_skip(pdev_device):
    pdev_device.execute(lambda: pytest.skip("not today"))

@pytest.mark.stress(runs=3)
def test_xfail(pdev_device):
    pytest.xfail("known")

@pytest.mark.stress(runs=3)
def test_skip_hides_nothing(pdev_device):
    if len(pdev_device) == 2:
        pytest.skip("too few")
    pdev_device.execute(lambda: pytest.fail("briefly", pytrace=False))

@pytest.mark.stress(runs=3)
def test_two_bugs(pdev_device):
    assert len(pdev_device) != 2
    raise KeyError("second")

@pytest.mark.stress(runs=2, devices=2)
def test_crossed(pdev_device):
    def step():
        if pdev.rank():
            pdev.barrier()
        else:
            pdev.barrier()
    pdev_device.execute(step)

@pytest.mark.stress(runs=30, devices=2, preempt="lines")
def test_lines(pdev_device):
    total = [0]
    def add():
        before = total[0]
        total[0] = before + 1
    pdev_device.execute(add)
    assert total == [2]
""",
    )
    assert outcomes(output) == {
        **dict.fromkeys(["default", "counts[devices=3]", "counts[dp=2,tp=2]"], "PASSED"),
        **dict.fromkeys(["runs", "seen", "crossed"], "PASSED"),
        **dict.fromkeys(["assert", "result", "skip_hides_nothing", "two_bugs", "lines"], "FAILED"),
        "skip": "SKIPPED",
        "xfail": "XFAIL",
    }, output
    for pattern in (
        r"assert \[1, 7\] == \[0, 7\]\n(E.*\n)*E +At index 0 diff.*\n(E.*\n)*E +Raised on CPU:1",
        r"as nondeterminism on 3 devices\. ",
        r"\nbriefly\nFound .*\nReplay it with: pytest test_it.py::test_skip_hides_nothing --pdev",
        r"Also found: error on 3 devices\n(.*\n)*KeyError: 'second'",
        r"PytestWarning: barrier pairs up from different lines",
    ):
        assert re.search(pattern, output), output


def test_the_example_in_the_docs_passes(shell):
    page = (Path(__file__).parents[2] / "docs/stress.md").read_text(encoding="utf-8")
    example = re.search(r"(?s)# test_sums.py\n(.*?)```", page)[1]
    status, output = shell("pytest -W error", example)
    assert status == 0 and "4 passed" in output, output


def test_misuse_is_refused_with_a_remedy(shell):
    _, output = shell(
        "pytest -v",
        """
@pytest.fixture
def ranks(pdev_device):
    return pdev_device.execute(pdev.rank)

@pytest.mark.stress
def test_fixture(pdev_device, ranks): ...

@pytest.mark.stress(runs=3)
def test_no_device(): ...

@pytest.mark.stress(rnus=3)
def test_typo(pdev_device): ...

@pytest.mark.stress(runs=0)
def test_value(pdev_device): ...

@pytest.mark.devices(2)
@pytest.mark.stress(devices=3)
def test_both(pdev_device): ...

@pytest.mark.stress
async def test_async(pdev_device): ...

@pytest.mark.parametrize("pdev_device", ["mine"])
@pytest.mark.stress
def test_override(pdev_device): ...
""",
    )
    assert "7 items" in output and set(outcomes(output).values()) == {"FAILED", "ERROR"}, output
    for remedy in (
        "call it from the test",
        "must take pdev_device",
        "does not take rnus",
        "in the stress mark, runs",
        "not in both",
        "cannot be async",
        "cannot be overridden",
    ):
        assert remedy in output


@pytest.mark.slow
def test_the_command_that_an_xdist_worker_prints_replays_and_never_passes_falsely(shell):
    _, output = shell("python -m pytest -n 2", RACE)
    assert "1 failed, 3 passed" in output, output
    command = re.search(r"Replay it with: (python -m pytest .*)", output)[1]
    token = command.split()[-1]

    status, output = shell(command)
    assert status == 1 and "assert (2 == 1" in output and "Replayed as error" in output, output

    status, output = shell(f"pytest -n 2 --pdev-replay {token}", RACE.replace("== 1", "> 0"))
    assert status == 0 and "1 passed, 3 deselected" in output, output

    status, output = shell(command, RACE.replace("first_to_arrive", "lambda: 1"))
    assert status == 1 and "no longer fits" in output, output

    status, output = shell(command, RACE.replace("first = ", "pytest.skip(); first = "))
    assert status == 1 and "did not run to its end" in output, output

    status, output = shell(f"pytest -n 2 --pdev-replay {token}", RACE.replace("_order", "_new"))
    assert status == 4 and "none of the selected stress tests" in output, output

    status, output = shell(f"pytest --pdev-replay {token[:-2]}")
    assert status == 4 and "is damaged" in output, output


STUCK = """
def stuck():
    if pdev.rank():
        threading.Event().wait()
    pdev.barrier()

@pytest.mark.timeout(0.5, func_only=True)
@pytest.mark.stress
def test_stressed(pdev_device):
    pdev_device.execute(stuck)

@pytest.mark.timeout(0.5, func_only=True)
def test_plain(pdev_device):
    pdev_device.execute(stuck)

@pytest.mark.stress(runs=2)
def test_next(pdev_device):
    pdev_device.execute(pdev.barrier)
"""


def test_a_timeout_by_signal_fails_the_stuck_test_and_the_rest_go_on(shell):
    _, output = shell("pytest -v --timeout-method=signal", STUCK)
    assert outcomes(output) == {"stressed": "FAILED", "plain": "FAILED", "next": "PASSED"}, output
    assert "Failed: Timeout" in output and "Stack of CPU:1" in output


def test_a_timeout_by_thread_ends_the_process_and_shows_the_stuck_line(shell):
    status, output = shell("pytest --timeout-method=thread", STUCK)
    assert status == 1 and "Timeout" in output and "in stuck" in output, output


def test_the_mark_takes_an_exhaustive_search_and_warns_if_it_is_not_complete(shell):
    tests = """
@pytest.mark.stress(devices=4, exhaustive=True, sends="buffered", faults=2)
def test_proved(pdev_device):
    pdev_device.collect(first_to_arrive)

@pytest.mark.stress(devices=4, exhaustive=True, runs=3)
def test_cut_short(pdev_device):
    pdev_device.collect(first_to_arrive)
"""
    status, output = shell("pytest -q -W error", tests)
    assert (status, "1 failed, 1 passed" in output) == (1, True)
    assert "the search on 4 devices is not complete: it ended at its limit on runs" in output
