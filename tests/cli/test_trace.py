import json

import pytest

STUCK = """
    import os, signal
    entered = threading.Event()
    def stuck():
        entered.set()
        time.sleep(1000)
    def main(device):
        future = device.submit(stuck)
        entered.wait()
        {}
"""


def steps(folder):
    events = json.loads((folder / "run.json").read_text())["traceEvents"]
    return [(e["name"], e["args"]["state"]) for e in events if e.get("cat") == "step"]


def test_the_page_is_written_where_the_command_began(write, run, tmp_path):
    write(
        "import os; os.mkdir('in'); os.chdir('in')\ndef main(device): device.execute(pdev.barrier)"
    )
    done = run("program.py", "--trace", "run.html")
    assert (done.returncode, done.stderr) == (0, "")
    page = (tmp_path / "run.html").read_text()
    assert page.startswith("<!doctype html>") and '"barrier"' in page


@pytest.mark.parametrize("path", ["missing/run.html", ".", ""])
def test_a_bad_path_is_wrong_usage_and_nothing_runs(write, run, path):
    write("def main(device): print('ran')")
    done = run("program.py", "--trace", path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("parallel-device: argument --trace: cannot write a trace to")


def test_a_failure_is_traced_and_keeps_its_traceback(write, run, tmp_path):
    write("def main(device): device.execute(divmod, 1, 0)")
    done = run("program.py", "--devices", "1", "--trace", "run.json")
    assert done.returncode == 1
    assert done.stderr == run("program.py", "--devices", "1").stderr
    assert steps(tmp_path) == [("divmod", "failed")]


@pytest.mark.parametrize(
    ("ending", "limit", "status"),
    [
        ("signal.raise_signal(signal.SIGINT)", "20", 130),
        ("future.result()", "1", 1),
        ("signal.signal(signal.SIGALRM, signal.SIG_IGN); time.sleep(1000)", "1", 1),
    ],
    ids=["Ctrl-C", "timeout", "a host that will not stop"],
)
@pytest.mark.slow
def test_a_stopped_program_shows_what_was_running(write, run, tmp_path, ending, limit, status):
    write(STUCK.format(ending))
    done = run("program.py", "--devices", "1", "--trace", "run.json", "--timeout", limit)
    assert done.returncode == status
    assert steps(tmp_path) == [("stuck", "running")]
