"""mpi4py programs under `--mpi4py`, beside `mpiexec`."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import figure, race, seconds, timed, versus
from peers.contest import KEEP_MEMORY

from parallel_device.compat import mpi4py_program
from parallel_device.stress import explore

CALLS = Path(__file__).with_name("mpi4py_calls.py")
MALLOC = [f"{name}={value}" for name, value in KEEP_MEMORY.items()]
SMALL = """\
from mpi4py import MPI
comm = MPI.COMM_WORLD
comm.send(comm.rank, 0) if comm.rank else [comm.recv() for _ in range(comm.size - 1)]
assert comm.allreduce(1) == comm.size
"""


def launchers(script, ranks):
    commands = {
        "ours": ["parallel-device", "run", script, "--mpi4py", "--devices", str(ranks)],
        "mpiexec": ["env", *MALLOC, "mpiexec", "-n", str(ranks), sys.executable, script],
    }
    return {
        name: lambda c=command: subprocess.check_output(c) for name, command in commands.items()
    }


def rows():
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "small.py")
        for what, head in ("without NumPy", ""), ("with NumPy", "import numpy\n"):
            script.write_text(head + SMALL)
            times = race({name: timed(run) for name, run in launchers(script, 4).items()}, 15)
            yield versus(f"A small script {what}, on 4 ranks", times, "mpiexec", (">=", 1))
        many = timed(launchers(script, 128)["ours"])
        yield figure("The same on 128 ranks", statistics.median(many() for _ in range(3)), seconds)
        reports = [explore(mpi4py_program(script), devices=3) for _ in range(5)]
        assert all(report.ok for report in reports)
        rate = statistics.median(report.runs / report.seconds for report in reports)
        yield figure("Runs a second under stress, on 3 ranks", rate, "{:.0f}".format, (">=", 20))
    yield from calls()


def calls():
    rounds = race(
        {name: lambda r=run: json.loads(r()) for name, run in launchers(CALLS, 2).items()}
    )
    for what in rounds["ours"][0]:
        times = {name: [each[what] for each in found] for name, found in rounds.items()}
        row = versus(what, times, "mpiexec", (">=", 1 / 5))
        if "MiB" not in what:
            ours = statistics.median(times["ours"])
            row = row._replace(target=figure(what, ours, seconds, ("<", 150e-6)).target)
        yield row
