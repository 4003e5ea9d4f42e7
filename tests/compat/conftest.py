import textwrap

import pytest

import parallel_device as pdev
from parallel_device.compat import mpi4py_program

collect_ignore = ["scripts"]  # importing one would start the real MPI

HEAD = "import os, sys, numpy as np; from mpi4py import MPI; "
HEAD += "comm = MPI.COMM_WORLD; rank, size = comm.rank, comm.size"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a script, whose own text begins on line 2, in the working directory."""
    monkeypatch.chdir(tmp_path)

    def write(text, name="solver.py", head=HEAD):
        (tmp_path / name).write_text(f"{head}\n{textwrap.dedent(text).lstrip()}", "utf-8")
        return name

    return write


@pytest.fixture
def run(script):
    """Runs a script on threads, and gives each rank's lines."""

    def run_on_threads(text, devices=2, **options):
        main = mpi4py_program(script(text, **options), compare_output=True)
        with pdev.ParallelDevice(devices) as device:
            return list(main(device).values())

    return run_on_threads
