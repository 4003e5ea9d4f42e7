import json
import os
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from parallel_device.cli import command
from tests.cli.conftest import COMMAND

RACE = """
    def step():
        if pdev.rank() == 0:
            return [pdev.recv() for _ in range(pdev.size() - 1)]
        pdev.send(pdev.rank(), 0)
    def main(device):
        print("chatter", sys.argv[1:])
        assert device.collect(step)[0] == [1, 2], "<&]]> \\x00\\x1b\\ud800"
"""
FEW = "--devices", "3", "--runs", "20"


@pytest.fixture
def stress(tmp_path):
    def stress(*words):
        line = [*COMMAND, "stress", *words]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=40)

    return stress


def test_the_printed_command_replays_in_a_shell_with_the_programs_output(write, stress, tmp_path):
    name, own = "it's a $HOME; `x` é*.py", ["a b", "--", "", "$(false)"]
    write(RACE, name)
    found = stress(name, *FEW, "--", *own)
    assert (found.returncode, found.stderr) == (1, "")
    assert "chatter" not in found.stdout
    command = found.stdout.split("Replay it with: ")[1].splitlines()[0]
    again = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert again.returncode == 1
    assert f"chatter {own}" in again.stdout
    assert "AssertionError: <&]]>" in again.stdout


@pytest.mark.slow
def test_jobs_share_the_runs_and_report_a_failure_once_in_json_and_xml(write, stress, tmp_path):
    write(RACE)
    done = stress("program.py", *FEW, "--jobs", "2", "--json", "--junit", "out.xml")
    report = json.loads(done.stdout)
    assert (report["ok"], report["runs"], len(report["failures"])) == (False, 20, 1)
    (failure,) = ElementTree.parse(tmp_path / "out.xml").iter("failure")
    assert r"<&]]> \x00\x1b\ud800" in failure.text

    token = report["failures"][0]["token"]
    damaged = stress("program.py", "--replay", token[:-2])
    assert (damaged.returncode, "damaged" in damaged.stderr) == (2, True)
    write("def main(device): pass")
    assert stress("program.py", "--replay", token).returncode == 2
    assert stress("program.py", *FEW).returncode == 0


@pytest.mark.parametrize("mode", [[], ["--real"]])
@pytest.mark.slow
def test_an_error_that_cannot_be_pickled_is_reported(write, stress, mode):
    write("def main(device): raise ValueError('locked', threading.Lock())")
    done = stress("program.py", "--devices", "2", "--runs", "2", "--json", *mode)
    [failure] = json.loads(done.stdout)["failures"]
    assert (failure["error"], failure["steps"]) == ("ValueError: locked", [])
    assert (failure["token"] is None) == bool(mode)
    assert "line 2, in main" in failure["text"]


@pytest.mark.parametrize("words", [["missing.py"], ["program.py", "--real", "--faults"]])
def test_wrong_usage_has_status_2(stress, words):
    done = stress(*words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(
    ("body", "mode", "kind"),
    [
        ("while True: pass", [], "hang"),
        ("threading.Event().wait()", ["--real"], "hang"),
        ("import os; os._exit(0)", [], "crash"),
    ],
)
@pytest.mark.slow
def test_the_command_ends_whatever_the_program_does(write, stress, body, mode, kind):
    write(f"def step():\n    {body}\ndef main(device): device.execute(step)")
    done = stress("program.py", "--devices", "1", "--max-seconds", "0.2", *mode)
    assert done.returncode == 1
    assert done.stdout.startswith(f"FAILED: {kind}")


def test_ctrl_c_prints_what_was_found_so_far(write, tmp_path):
    write("""
        def main(device):
            assert len(device) == 3
            open("reached", "w").close()
            threading.Event().wait()
    """)
    os.mkfifo(tmp_path / "reached")
    command = [*COMMAND, "stress", "program.py", "--devices", "2,3", "--runs", "2"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        (tmp_path / "reached").read_text()
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate(timeout=30)
    assert process.returncode == 130
    assert "Interrupted. 1 failure (error)" in output


SUM = """
    def step():
        if pdev.rank() == 0:
            return sum(pdev.recv() for _ in range(pdev.size() - 1))
        pdev.send(pdev.rank(), 0)
    def main(device):
        return device.collect(step)
"""


@pytest.mark.parametrize(("runs", "is_complete"), [("100", True), ("6", False)])
def test_jobs_share_an_exhaustive_search(write, stress, tmp_path, runs, is_complete):
    write(SUM)
    options = "--exhaustive --sends buffered --devices 5 --jobs 2 --json --junit out.xml --runs"
    done = stress("program.py", *options.split(), runs)
    report = json.loads(done.stdout)
    assert (done.returncode, report["complete"]) == (0, is_complete)
    assert report["runs"] == (24 if is_complete else 6)
    assert bool(report["assumptions"]) == is_complete != bool(report["warnings"])
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert suite.get("tests") == "1"
    assert suite.find("*/property[@name='complete']").get("value") == str(is_complete).lower()
    assert ("a proof only" if is_complete else "limit on runs") in suite.findtext("system-out")


@pytest.mark.parametrize(
    ("words", "faults"),
    [("--faults program.py", 1), ("program.py --faults", 1), ("--faults 2 program.py", 2)],
)
def test_faults_may_have_a_count_and_may_come_before_the_program(words, faults):
    options = command._parse(["stress", "--runs=1", *words.split()])
    assert (options.program, options.faults) == ("program.py", faults)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--exhaustive --preempt lines", "share no Python state"),
        ("--exhaustive --real", "need the simulator"),
        ("--sends buffered --real", "need the simulator"),
    ],
)
def test_options_that_cannot_go_together_are_refused(capsys, words, reason):
    assert command.main(["stress", "program.py", *words.split()]) == 2
    assert reason in capsys.readouterr().err
