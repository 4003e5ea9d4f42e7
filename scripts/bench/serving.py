"""Other checkouts and settings of the library, each running `workloads` in a process of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from environments import ROOT

RELEASE = "fd46cb4"


@contextlib.contextmanager
def served(checkout=ROOT, **settings):
    """A function that has the library in `checkout` run a workload, and returns its figure."""

    def ask(name):
        print(name, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    command = [sys.executable, Path(__file__).with_name("workloads.py"), checkout]
    environment = os.environ | settings | {"PYTHONPATH": str(checkout)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=checkout, env=environment, text=True, **pipes) as process:
        yield ask


@contextlib.contextmanager
def served_release():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        with served(folder) as ask:
            yield ask
