"""From what size 2 devices beat one core, in an iteration of the conjugate-gradient example.

As a program, it prints the seconds that threads take for the unknowns that it is given.
"""

import statistics
import subprocess
import sys
from functools import partial

import mpi_calls
from bench_mpi import beside_mpi4py
from environments import ROOT
from harness import print_table, ratios, seconds, timed, versus
from mpi_calls import ITERATIONS
from threadpoolctl import threadpool_limits

import parallel_device as pdev
from parallel_device.mpi import MpiDevice

SIDES = 100, 150, 200, 300, 400, 600, 800
COLUMNS = {"threads": "Threads", "no GIL": "Without the GIL", "ours": "MPI", "mpi4py": "mpi4py"}


def report(options):
    install = [ROOT / "scripts" / "test-matrix", "3.14t", "--", "--version"]
    subprocess.run(install, check=True, stdout=sys.stderr)
    with MpiDevice(2) as device, threadpool_limits(1):
        results = {side**2: contest(device, side**2) for side in SIDES}
    header = "Unknowns", "One core", *COLUMNS.values()
    print_table((row(*result) for result in results.items()), header)
    print("\nIn brackets is the time of one core divided by that one.\n")
    what = "Threads within 1.15 times mpi4py, 160,000 unknowns"
    print_table([versus(what, results[160_000], "mpi4py", (">=", 1 / 1.15), "threads")])


def contest(device, unknowns):
    def in_a_process(python):
        return float(subprocess.check_output([python, __file__, str(unknowns)]))

    others = {
        "one core": timed(mpi_calls.serial("poisson", unknowns), 3),
        "threads": partial(in_a_process, sys.executable),
        "no GIL": partial(in_a_process, ROOT / ".venv-3.14t" / "bin" / "python"),
    }
    times = beside_mpi4py(device, "poisson", unknowns, 3, rounds=5, **others)
    return {name: [each / ITERATIONS for each in spent] for name, spent in times.items()}


def row(unknowns, times):
    def cell(name):
        gain = statistics.median(ratios(times, "one core", name))
        return f"{seconds(statistics.median(times[name]))} ({gain:.2f})"

    return f"{unknowns:,}", seconds(statistics.median(times["one core"])), *map(cell, COLUMNS)


if __name__ == "__main__":
    with pdev.ParallelDevice(2) as threads:
        print(threads.collect(mpi_calls.measure_ours, "poisson", int(sys.argv[1]), 3)[0])
