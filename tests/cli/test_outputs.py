"""Output flags leave other files alone, and a reader may go away."""

import os
import subprocess

import pytest

from parallel_device.cli import main
from tests.cli.conftest import COMMAND

SOURCE = "def main(device): pass\n"


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Runs a command line that must be refused, and must change no file."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "package").mkdir()
    for name in "program.py", "script", "helper.py", "package/module.py", "data":
        (tmp_path / name).write_text(SOURCE)
    (tmp_path / "soft.html").symlink_to("script")
    (tmp_path / "hard.json").hardlink_to("package/module.py")

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def refusal(line):
        before = files()
        assert main(line.split()) == 2
        assert files() == before
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize(
    "command", ["run --trace", "simulate --devices 2 --trace", "stress --junit"]
)
@pytest.mark.parametrize(
    ("words", "use"),
    [
        ("program.py program.py", "the program"),
        ("package/../script script:main", "the program"),
        ("soft.html script", "the program"),
        ("hard.json package.module:main", "the program"),
        ("helper.py program.py", "Python source"),
        ("data program.py -- ./data", "among the program's arguments"),
        ("new program.py -- --out=./new", "among the program's arguments"),
    ],
)
def test_an_output_never_replaces_the_program_or_its_files(refusal, command, words, use):
    flag, path = command.split()[-1], words.split()[0]
    assert f"{flag}: {path} is {use}, and would be overwritten" in refusal(f"{command} {words}")


@pytest.mark.parametrize(
    ("line", "use"),
    [
        ("simulate program.py --devices 2 --cluster data --trace data", "the cluster file"),
        ("run program.py --backend mpi --launcher ./script --trace script", "the launcher"),
        ("calibrate data --force --output ./data", "the log"),
    ],
)
def test_an_output_never_replaces_the_file_of_another_flag(refusal, line, use):
    assert f"{use}, and would be overwritten. Name another file." in refusal(line)


def test_an_output_is_not_where_standard_output_goes_and_another_file_works(write, tmp_path):
    write("def main(device): print('kept')")
    (tmp_path / "old.json").write_text("an earlier trace")
    with (tmp_path / "log").open("w") as log:
        for path, status in ("log", 2), ("old.json", 0):
            command = [*COMMAND, "run", "program.py", "--trace", path]
            assert subprocess.run(command, cwd=tmp_path, stdout=log).returncode == status
    assert (tmp_path / "log").read_text() == "kept\n"
    assert "traceEvents" in (tmp_path / "old.json").read_text()


@pytest.fixture
def unread(tmp_path, write):
    """Runs a command line whose standard output is a pipe without a reader."""
    write("""
        def main(device):
            print("buffered")
        def chatty(device):
            device.execute(lambda: print("at once", flush=True))
    """)
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}

    def unread(line):
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer, "wb") as pipe:
            done = subprocess.run(
                [*COMMAND, *line.split()],
                cwd=tmp_path,
                env=environment,
                stdout=pipe,
                stderr=subprocess.PIPE,
                text=True,
            )
        return done.returncode, done.stderr

    return unread


@pytest.mark.parametrize(
    "line",
    ["run program.py", "simulate program.py:chatty --devices 2"],
)
def test_a_closed_pipe_ends_the_command_without_a_word(unread, line):
    assert unread(line) == (141, "")


def test_a_closed_pipe_loses_no_report_file(unread, tmp_path):
    assert unread("stress program.py --devices 2 --runs 1 --json --junit out.xml") == (141, "")
    assert "<testsuite " in (tmp_path / "out.xml").read_text()


def test_a_broken_pipe_of_the_programs_own_is_a_failure(write, run):
    write("def main(device): raise BrokenPipeError('its own')")
    done = run("program.py")
    assert done.returncode == 1 and "BrokenPipeError: its own" in done.stderr
