"""This checkout beside the last release, each in a process of its own."""

from functools import partial

from harness import Row, race, versus
from serving import RELEASE, served, served_release
from workloads import COUNTS, TIMES

NOISE = 0.95  # two processes of one checkout differ by about so much
LONG = "100 simulated all-reduces, 1,024 devices"
TARGETS = {
    "All-reduce, 4 B": 3,
    "All-reduce, 4 B, 8 devices": 2.5,
    "All-reduce of a float": 3,
    "All-reduce of a float, 8 devices": 2.5,
    "All-reduce of 50 gradients": 4,
    "All-reduce of 50 gradients, 8 devices": 4,
    LONG: 2,
}


def rows():
    with served() as ours, served_release() as theirs:
        for name in TIMES:
            contenders = {"ours": partial(ours, name), RELEASE: partial(theirs, name)}
            times = race(contenders, 3 if name == LONG else 21)
            yield versus(name, times, RELEASE, (">=", TARGETS.get(name, NOISE)))
        for name in COUNTS:
            yield Row(name, f"{ours(name):g}", f"{RELEASE}: {theirs(name):g}")
