import signal
import subprocess
from argparse import ArgumentTypeError

import pytest

from parallel_device.cli import values
from tests.cli.conftest import COMMAND


def files_in(traceback):
    lines = [line.strip(" |") for line in traceback.splitlines()]
    return {line.split('"')[1].rpartition("/")[2] for line in lines if line.startswith('File "')}


@pytest.mark.parametrize(
    ("text", "devices"),
    [("4", 4), ("dp=2, tp=3", {"dp": 2, "tp": 3}), ("CPU:0,cpu:5", ["CPU:0", "cpu:5"])],
)
def test_devices_are_a_count_a_mesh_or_names(text, devices):
    assert values.devices(text) == devices


@pytest.mark.parametrize(
    "text", ["", "0", "-1", "4097", "2.5", "2,3", "dp=", "dp=0", "a=2,a=2", "a=2,CPU:0", "CPU:x"]
)
def test_other_devices_are_refused(text):
    with pytest.raises(ArgumentTypeError):
        values.devices(text)


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "1e30", "soon"])
def test_a_timeout_is_a_positive_number(text):
    with pytest.raises(ArgumentTypeError, match="seconds"):
        values.seconds(text)


def test_a_program_gets_its_device_its_arguments_and_its_neighbours(write, run):
    write("NAME = 'beside'", "my code/neighbour.py")
    source = """
        import neighbour, pickle
        def train(device):
            assert pickle.loads(pickle.dumps(train)) is train
            print(device.mesh, sys.argv, neighbour.NAME)
            return 7
        if __name__ == "__main__":
            print("guarded")
    """
    write(source, "my code/job.py")
    done = run("my code/job.py:train", "--devices", "dp=2,tp=2", "--", "-v", "--", "a b")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "{'dp': 2, 'tp': 2} ['my code/job.py', '-v', '--', 'a b'] beside\n"


def test_a_program_may_be_in_a_package(write, run):
    write("NAME = 'relative'", "package/__init__.py")
    write("from . import NAME\ndef go(device): print(NAME, len(device))", "package/module.py")
    assert run("package.module:go", "--devices", "3").stdout == "relative 3\n"


def test_a_file_named_like_a_loaded_module_does_not_displace_it(write, run):
    write("import copy\ndef main(device): print(copy.copy(1))", "copy.py")
    assert run("copy.py").stdout == "1\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.py", "cannot read 'missing.py': No such file"),
        ("no.such:main", "there is no file or module 'no.such'"),
        ("program.py:other", "has no function 'other'"),
        ("program.py:bare", "must take one argument"),
        ("program.py:lazy", "would run nothing"),
        ("broken.py", "broken.py:2: SyntaxError"),
        ("broken", "broken:2: SyntaxError"),
        ("program.py --devices many", "Give a count such as 4"),
        ("program.py --devices GPU:0", "Write 'CPU:0'"),
        ("program.py --epochs 3", "Put the program's own after --"),
    ],
)
@pytest.mark.slow
def test_wrong_usage_gets_a_short_message_and_status_2(write, run, words, message):
    write("def main(device): pass\ndef bare(): pass\nasync def lazy(device): pass")
    write("def main(device)", "broken.py")
    done = run(*words.split())
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("target", ["program.py", "program"])
def test_a_failing_import_is_the_programs_failure(write, run, target):
    write("import not_installed")
    done = run(target)
    assert done.returncode == 1
    assert "No module named 'not_installed'" in done.stderr
    assert files_in(done.stderr) == {"program.py"}


CHAINED = """
    def step():
        pdev.all_reduce(1 // pdev.rank())
    def main(device):
        try:
            device.execute(step)
        except ZeroDivisionError as first:
            try:
                device.split(3)
            except ValueError as second:
                raise ExceptionGroup("[red]both[/red]", [second]) from first
"""


def test_a_failure_shows_the_users_frames_and_each_devices_state(write, run):
    write(CHAINED)
    done = run("program.py", "--devices", "3")
    assert done.returncode == 1
    assert files_in(done.stderr) == {"program.py"}
    text = " ".join(done.stderr.split())
    assert "CPU:0 failed with ZeroDivisionError program.py:3 in step" in text
    assert "CPU:1-2 cancelled in all_reduce program.py:3 in step" in text
    assert "[red]both[/red]" in text


def test_verbose_adds_the_log_and_our_frames(write, run):
    write(CHAINED)
    done = run("program.py", "--devices", "3", "-v")
    assert "opened 3 devices" in done.stderr
    assert "device.py" in files_in(done.stderr)


def test_a_submitted_step_that_nobody_looked_at_fails_the_program(write, run):
    write("def main(device): device.submit(lambda: 1 / 0)")
    done = run("program.py")
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr


def test_a_program_may_choose_its_status(write, run):
    write("def main(device): sys.exit(3)")
    done = run("program.py", "--timeout", "60")
    assert (done.returncode, done.stderr) == (3, "")


def test_ctrl_c_gives_status_130_even_with_a_stuck_device(write, tmp_path):
    write("""
        def stuck():
            print("running", flush=True)
            threading.Event().wait()
        def main(device):
            device.execute(stuck)
    """)
    with subprocess.Popen(
        [*COMMAND, "run", "program.py", "--devices", "1"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout.readline() == "running\n"
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "KeyboardInterrupt" in errors
    assert "Stack of CPU:0" in errors
