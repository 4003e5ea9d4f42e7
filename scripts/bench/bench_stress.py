"""The stress runner's speed and memory.

Run this file itself for the table of docs/proofs.md.
"""

import gc
import os
import runpy
import statistics
import sys
from pathlib import Path

from harness import figure

import parallel_device as pdev
from parallel_device.stress import explore

PROGRAMS = Path(__file__).parents[2] / "tests" / "stress" / "programs.py"
REPEATS = 200


def rows():
    yield runs_to_prove("Six senders to one receiver from any source", from_all, 7, 720)
    yield runs_to_prove("100 all-reduces on 8 devices", all_reduces, 8, 1)
    yield runs_a_second("any core")
    if hasattr(os, "sched_setaffinity"):
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {max(cores)})  # threads inherit it
        try:
            yield runs_a_second("one core")
        finally:
            os.sched_setaffinity(0, cores)
    yield memory_growth("a sample, one all-reduce", lambda: pdev.all_reduce(1), devices=2)
    options = {"exhaustive": True, "sends": "buffered", "devices": 3}
    yield memory_growth("exhaustive, 2 senders of 10 messages", lambda: from_all(10), **options)


def from_all(each=1):
    if pdev.rank():
        return [pdev.send(pdev.rank(), 0) for _ in range(each)]
    return sum(pdev.recv() for _ in range(each * (pdev.size() - 1)))


def all_reduces():
    return [pdev.all_reduce(number) for number in range(100)]


def runs_to_prove(what, step, devices, most):
    report = explore(lambda d: d.collect(step), devices=devices, exhaustive=True, sends="buffered")
    assert report.ok
    assert report.complete
    what = f"{what}: runs of a complete search, which took {report.seconds:.2f} s"
    return figure(what, report.runs, str, ("<=", most))


def runs_a_second(where):
    def program(device):
        return device.collect(lambda: [pdev.all_reduce(number) for number in range(10)])

    reports = [explore(program, devices=3, runs=200) for _ in range(7)]
    assert all(report.ok for report in reports)
    rate = statistics.median(report.runs / report.seconds for report in reports)
    what = f"Runs a second, 3 devices, 10 all-reduces, {where}"
    return figure(what, rate, "{:.0f}".format, (">=", 600))


def memory_growth(what, step, runs=100_000, warm_up=2000, **options):
    """Counts the blocks of Python's allocator, since tracing them would take minutes."""
    calls, blocks = 0, []

    def program(device):
        nonlocal calls
        calls += 1
        if calls in (warm_up, runs):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
        return device.collect(step)

    explore(program, runs=runs, **options).check()
    what = f"Python blocks gained from run {warm_up:,} to {runs:,}: {what}"
    return figure(what, blocks[1] - blocks[0], "{:,}".format, ("<", 1000))


def shows_on_repetition(case):
    """Whether a run on real threads raises, or returns something else than the first."""
    with pdev.ParallelDevice(case.options["devices"]) as device:
        try:
            return len({repr(case.buggy(device)) for _ in range(REPEATS)}) > 1
        except Exception:
            return True


def print_detection_table():
    families = {}
    for case in runpy.run_path(str(PROGRAMS))["CASES"].values():
        failures = explore(case.buggy, **case.options).failures
        run = next((each.run for each in failures if each.kind == case.kind), "not found")
        row = str(run), shows_on_repetition(case), str(case.proof())
        families.setdefault(case.family, []).append(row)
    print("| Family | Run that finds each bug | Found by repetition | Runs to prove each twin |")
    print("| --- | --- | --- | --- |")
    for family, found in families.items():
        runs, repeated, proofs = zip(*found, strict=True)
        cells = family, ", ".join(runs), f"{sum(repeated)} of {len(found)}", ", ".join(proofs)
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    print_detection_table()
