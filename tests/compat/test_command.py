"""`--mpi4py`, as users type it."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import coverage
import pytest

from tests.mpi.ranks import assert_gone

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "parallel_device"]
STUCK = """
    import subprocess
    child = subprocess.Popen(["sleep", "100"])
    pids = comm.gather([os.getpid(), os.getppid(), child.pid])
    def spin():
        if rank == 0:
            print(*sum(pids, []))
        while True: pass
    comm.recv() if rank else spin()
    """


def command(words, **options):
    options = {"capture_output": True, "text": True, "timeout": 50} | options
    return subprocess.run([*COMMAND, *shlex.split(words)], **options)


def test_run_passes_arguments_input_and_the_exit_status(script):
    script("print(rank, sys.argv[1:], repr(sys.stdin.read())); sys.exit(7 * rank)")
    done = command("run solver.py --mpi4py --devices 2 -- -v 'a b'", input="typed")
    assert sorted(done.stdout.splitlines()) == ["0 ['-v', 'a b'] 'typed'", "1 ['-v', 'a b'] ''"]
    assert done.stderr == "parallel-device: CPU:1 exited with status 7 at solver.py:2 in <module>\n"
    assert done.returncode == 7


def test_a_traceback_has_only_the_scripts_frames(script):
    script("def résoudre():\n    comm.send(1, size)\nif rank: résoudre()\ncomm.barrier()")
    done = command("run solver.py --mpi4py --devices 2")
    assert re.findall(r'File ".*?(\w+\.py)", line (\d+)', done.stderr) == [
        ("solver.py", "4"),
        ("solver.py", "3"),
    ]
    assert "mpi4py.MPI.Exception: Invalid rank" in done.stderr and "Raised on CPU:1" in done.stderr
    assert done.returncode == 1


def test_a_leftover_is_a_warning(script):
    script("if rank: comm.send(1, 0)")
    done = command("run solver.py --mpi4py --devices 2")
    assert done.stderr.startswith("parallel-device: warning: CPU:0 returned and left a message")
    assert done.returncode == 0


@pytest.mark.parametrize("words", ["run", "simulate"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process(script, words, number):
    arguments = [*COMMAND, words, script(STUCK), "--mpi4py", "--devices", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, start_new_session=True, **pipes) as process:
        pids = list(map(int, process.stdout.readline().split()))
        os.killpg(process.pid, number)
        _, errors = process.communicate(timeout=20)
    assert len(pids) == 6
    assert_gone([(pids, [])])
    if number == signal.SIGINT:
        assert process.returncode == 130
        assert re.search(r"Stack of CPU:0.*\n.*line 9.*\n.*\n.*in spin", errors)


def test_a_killed_search_leaves_no_process(script, fifo):
    script(STUCK.replace("print(*sum(pids, []))", "print(*sum(pids, []), file=open('fifo', 'w'))"))
    with subprocess.Popen([*COMMAND, "stress", "solver.py", "--mpi4py"]) as process:
        pids = list(map(int, fifo.read_text().split()))
        process.kill()
    assert len(pids) == 6
    assert_gone([(pids, [])])


def test_a_host_that_exits_in_the_middle_of_a_run_ends_its_ranks(script, fifo):
    script(STUCK.replace("print(*sum(pids, []))", "print(*sum(pids, []), file=open('fifo', 'w'))"))
    host = """
        import threading, parallel_device as pdev, parallel_device.compat
        main, device = pdev.compat.mpi4py_program("solver.py"), pdev.ParallelDevice(2)
        threading.Thread(target=main, args=[device], daemon=True).start()
        print(open("fifo").read())
        """
    arguments = [sys.executable, script(host, "host.py", head="")]
    done = subprocess.run(arguments, capture_output=True, timeout=20, check=True)
    assert_gone([(list(map(int, done.stdout.split())), [])])


def test_a_timeout_says_where_ranks_are_and_leaves_no_process(script):
    done = command(f"run {script(STUCK, 'étape.py')} --mpi4py --devices 2 --timeout 3")
    assert done.returncode == 1
    assert re.search(r'étape.py", line 8, in spin\n +while True', done.stderr)
    assert re.search(r"CPU:1 +cancelled in recv +étape.py:9", done.stderr)
    assert_gone([(list(map(int, done.stdout.split())), [])])


def test_stress_finds_a_race_in_the_output_and_its_command_replays_it(script):
    script("comm.send(rank, 0) if rank else print(comm.recv(), comm.recv(), sys.argv[1])")
    search = "stress solver.py --mpi4py --devices 3 --runs 12"
    assert command(f"{search} -- x").returncode == 0
    found = command(f"{search} --compare-output -- x")
    assert found.returncode == 1 and "FAILED: nondeterminism" in found.stdout
    replay = re.search("Replay it with: (.*)", found.stdout)[1]
    again = subprocess.run(shlex.split(replay), capture_output=True, text=True, timeout=50)
    assert again.returncode == 1 and {"1 2 x", "2 1 x"} <= set(again.stdout.splitlines())


def test_a_soak_on_real_threads_is_strict_too(script):
    words = "stress solver.py --mpi4py --real --devices 2 --runs 8"
    script("comm.isend(1, 1 - rank); comm.recv()")
    assert "without waiting" in command(words).stdout
    script("comm.sendrecv(1, 1 - rank)")
    assert command(words).returncode == 0


def test_simulate_measures_unless_told_otherwise(script):
    script("sum(range(100_000)); comm.allreduce(1)")
    words = "simulate solver.py --mpi4py --devices 1,2 --json --trace run.json"
    for option, is_free in ("", False), ("--compute declared", True):
        runs = json.loads(command(f"{words} {option}").stdout)["runs"]
        assert [run["report"]["devices"][0]["compute"] == 0 for run in runs] == [is_free] * 2
    assert '"allreduce"' in Path("run.json").read_text()


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("run solver.py --mpi4py --backend mpi", "mpiexec python solver.py"),
        ("stress missing.py --mpi4py", "no file or module 'missing.py'"),
        ("stress solver.py --compare-output", "it is for --mpi4py"),
        ("stress solver.py --mpi4py --faults", "Leave them out"),
        ("simulate solver.py --mpi4py --devices 4 --alike device", "Leave it out"),
        ("run solver.py", "add --mpi4py"),
    ],
)
def test_wrong_usage_has_a_remedy(script, words, remedy):
    script("")
    done = command(words)
    assert (done.returncode, remedy in done.stderr) == (2, True)


SUITE = """
    import unittest
    class Sums(unittest.TestCase):
        def test_total(self):
            if rank:
                value = 1
            else:
                value = int(os.environ.get("FIRST", 1))
            self.assertEqual(comm.allreduce(value), size)
    """


@pytest.mark.parametrize("runner", ["pytest -- -q", "unittest"])
def test_a_suite_passes_and_fails_on_every_rank(script, runner):
    script(SUITE, "test_sums.py")
    words = "run --mpi4py --devices 2 " + runner
    passed, failed = command(words), command(words, env=os.environ | {"FIRST": "2"})
    assert (passed.returncode, failed.returncode) == (0, 1)
    assert len(re.findall(r"(?m)^(1 passed|OK$)", passed.stdout + passed.stderr)) == 2
    assert len(re.findall(r"(?m)^(1 failed|FAILED \()", failed.stdout + failed.stderr)) == 2


def test_a_stress_test_with_the_fixture_holds_a_script_to_the_standard(script):
    script("if rank: comm.send(1, 0)")
    test = """
        @pytest.mark.devices(2)
        @pytest.mark.stress(runs=2)
        def test_solver(pdev_device):
            mpi4py_program("solver.py")(pdev_device)
        """
    head = "import pytest; from parallel_device.compat import mpi4py_program"
    arguments = [sys.executable, "-m", "pytest", script(test, "test_solver.py", head)]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=50)
    assert done.returncode == 1
    assert "MismatchError: CPU:0 returned and left a message unread" in done.stdout


def test_coverage_measures_every_rank(script):
    script(SUITE, "test_sums.py")
    words = "run coverage --mpi4py --devices 2 -- run --parallel-mode --source . -m pytest"
    assert command(words).returncode == 0
    parts = [coverage.CoverageData(path) for path in Path().glob(".coverage.*")]
    for part in parts:
        part.read()
    branches = [{6, 8} & set(part.lines(os.path.abspath("test_sums.py"))) for part in parts]
    assert sorted(map(list, branches)) == [[6], [8]]
