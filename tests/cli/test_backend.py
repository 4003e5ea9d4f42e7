import subprocess
import sys

import pytest

MPI = "--backend", "mpi", "--devices", "2"


def test_a_program_on_mpi_loads_once_and_keeps_its_globals_and_neighbours(write, run):
    write("def double(x): return 2 * x", "my code/neighbour.py")
    source = """
        import os
        import neighbour

        print("loading", sys.argv[1])

        def step():
            return os.getpid(), pdev.all_reduce(neighbour.double(SCALE))

        def main(device):
            global SCALE
            SCALE = int(sys.argv[1])
            pids, totals = zip(*device.collect(step))
            print(len({os.getpid(), *pids}), *totals)
    """
    write(source, "my code/train.v2.py")
    launcher = "--launcher", "mpiexec -n {n}", "--address", "127.0.0.1"
    done = run("my code/train.v2.py", *MPI, *launcher, "--", "5")
    assert (done.returncode, done.stdout, done.stderr) == (0, "loading 5\n3 20 20\n", "")


def test_a_failure_on_mpi_shows_the_workers_line(write, run):
    write("def main(device):\n    device.execute(lambda: 1 / pdev.rank())")
    done = run("program.py", *MPI, "--hosts", "127.0.0.1")
    assert done.returncode == 1
    assert 'program.py", line 3, in <lambda>' in done.stderr
    assert "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--backend", "gpu"], "invalid choice"),
        (["--hosts", "localhost"], "Add --backend mpi"),
        (["--launcher", "mpiexec"], "Add --backend mpi"),
        (["--address", "127.0.0.1"], "Add --backend mpi"),
        ([*MPI, "--hosts", "localhost,"], "not a host name"),
        ([*MPI, "--launcher", "'mpiexec"], "launcher must be a command"),
        ([*MPI, "--hosts", "localhost", "--launcher", "mpiexec"], "has no {hosts}"),
        (["--backend", "mpi", "--devices", "CPU:0,CPU:1"], "Pass the count, 2"),
    ],
)
@pytest.mark.slow
def test_wrong_usage_has_status_2(write, run, words, complaint):
    write("def main(device): print('ran')")
    done = run("program.py", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr


def test_without_the_extra_the_command_says_what_to_install():
    hide = "import runpy, sys; sys.modules['mpi4py'] = None"
    command = [
        sys.executable,
        "-c",
        f"{hide}; runpy.run_module('parallel_device', {{}}, '__main__')",
    ]
    done = subprocess.run([*command, "run", "program.py", *MPI], capture_output=True, text=True)
    assert done.returncode == 2
    assert 'pip install ".[mpi]"' in done.stderr
