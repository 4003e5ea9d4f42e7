"""The stress runner's speed and memory.

Run this file itself for the table of docs/stress.md.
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
    can_pin = hasattr(os, "sched_setaffinity")
    if can_pin:
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {max(cores)})  # threads inherit it
    try:
        yield runs_a_second("one core" if can_pin else "any core")
        yield memory_growth()
    finally:
        if can_pin:
            os.sched_setaffinity(0, cores)


def runs_a_second(where):
    def program(device):
        return device.collect(lambda: [pdev.all_reduce(number) for number in range(10)])

    reports = [explore(program, devices=3, runs=200) for _ in range(7)]
    assert all(report.ok for report in reports)
    rate = statistics.median(report.runs / report.seconds for report in reports)
    what = f"Runs a second, 3 devices, 10 all-reduces, {where}"
    return figure(what, rate, "{:.0f}".format, (">=", 300))


def memory_growth(runs=100_000, warm_up=2000):
    """Counts the blocks of Python's allocator, since tracing them would take minutes."""
    calls, blocks = 0, []

    def program(device):
        nonlocal calls
        calls += 1
        if calls in (warm_up, runs):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
        return device.collect(lambda: pdev.all_reduce(1))

    explore(program, devices=2, runs=runs).check()
    what = f"Python blocks gained from run {warm_up:,} to {runs:,}, 2 devices, one all-reduce"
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
        families.setdefault(case.family, []).append((str(run), shows_on_repetition(case)))
    print("| Family | Run in which `explore` finds each bug | Found by repetition |")
    print("| --- | --- | --- |")
    for family, found in families.items():
        runs, repeated = zip(*found, strict=True)
        print(f"| {family} | {', '.join(runs)} | {sum(repeated)} of {len(found)} |")


if __name__ == "__main__":
    print_detection_table()
