"""This checkout beside the last release, each in a process of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import Row, race, versus
from workloads import COUNTS, TIMES

RELEASE = "fd46cb4"
ROOT = Path(__file__).resolve().parents[2]
ROUNDS = 21
NOISE = 0.95  # two processes of one checkout differ by about so much


def rows():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        with served(ROOT) as ours, served(folder) as theirs:
            for name in TIMES:
                times = race({"ours": partial(ours, name), RELEASE: partial(theirs, name)}, ROUNDS)
                yield versus(name, times, RELEASE, (">=", NOISE))
            for name in COUNTS:
                yield Row(name, f"{ours(name):g}", f"{RELEASE}: {theirs(name):g}")


@contextlib.contextmanager
def served(checkout):
    """A function that has the library in `checkout` run a workload, and returns its figure."""

    def ask(name):
        print(name, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    command = [sys.executable, Path(__file__).with_name("workloads.py"), checkout]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=checkout, env=environment, text=True, **pipes) as process:
        yield ask
