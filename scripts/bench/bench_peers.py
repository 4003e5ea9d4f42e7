"""Side by side with TensorFlow, JAX, gloo, MPICH, a thread pool and bare threads."""

import os
import statistics
import subprocess
import sys

from harness import figure, print_table, race, seconds
from peers import targets
from peers.cases import MEASURES, SIZED, SIZES, Case
from peers.contest import Contest
from peers.matrix import print_matrix

IMPORT = """
import time, numpy
start = time.perf_counter()
import parallel_device
print(time.perf_counter() - start)
"""


def report(options):
    results, reasons, idle = {}, {}, []
    for devices in options.devices:
        if cases := list(chosen_cases(options, devices)):
            with Contest(["ours", *options.peers], devices) as contest:
                results |= {case: contest.run(case, options.rounds) for case in cases}
                reasons |= contest.reasons
                idle.append(contest.idle_load())
    order = sorted(results, key=lambda case: (list(MEASURES).index(case.measure), *case[1:]))
    results = {case: results[case] for case in order}

    rows = list(targets.rows(results))
    if "import" in options.measures:
        rows.append(import_time(options.rounds))
    if results:
        print_matrix(results, options.peers, reasons)
        what = "Share of a core that all idle contenders use together"
        rows.append(figure(what, max(idle), "{:.1%}".format, ("<", 0.02)))
    print_table(rows)
    if options.chart:
        from peers.chart import draw  # matplotlib is slow to import

        draw(results, options.chart)


def chosen_cases(options, devices):
    for measure in options.measures:
        if measure in SIZED:
            yield from (Case(measure, devices, SIZES[size]) for size in options.sizes)
        elif measure in MEASURES:
            yield Case(measure, devices)


def import_time(rounds):
    def in_a_fresh_process():
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # the warm-up writes the .pyc files
        return float(subprocess.check_output([sys.executable, "-c", IMPORT], env=env))

    median = statistics.median(race({"ours": in_a_fresh_process}, rounds)["ours"])
    return figure("`import parallel_device`, after NumPy", median, seconds, ("<", 0.1))
