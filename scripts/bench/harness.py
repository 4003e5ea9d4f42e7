"""Alternating runs, and the rows that report them."""

import itertools
import operator
import statistics
import time
import tracemalloc
from typing import NamedTuple

ROUNDS = 9
_TESTS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


class Row(NamedTuple):
    what: str
    ours: str
    peer: str = ""
    ratio: str = ""
    target: str = ""


def timed(fn, repeats=1):
    """A contender: it calls `fn` `repeats` times, and gives the seconds for one call."""

    def contender():
        start = time.perf_counter()
        for _ in range(repeats):
            fn()
        return (time.perf_counter() - start) / repeats

    return contender


def race(contenders, rounds=ROUNDS):
    """Warm each contender up, then run them in turn, in an order that flips every round."""
    times = {name: [] for name in contenders}
    for contender in contenders.values():
        contender()
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            times[name].append(contenders[name]())
    return times


def ratios(times, peer, ours="ours"):
    """For each round, the peer's time divided by ours."""
    return [theirs / mine for mine, theirs in zip(times[ours], times[peer], strict=True)]


def meets(value, target):
    test, bound = target
    return _TESTS[test](value, bound)


def versus(what, times, peer, target=None, ours="ours"):
    """A row with the median and range, over the rounds, of the peer's time divided by ours."""
    each = ratios(times, peer, ours)
    ratio = statistics.median(each)
    return Row(
        what,
        seconds(statistics.median(times[ours])),
        f"{peer}: {seconds(statistics.median(times[peer]))}",
        f"{ratio:.2f} ({min(each):.2f}-{max(each):.2f})",
        _verdict(ratio, target, "{:.3g}".format),
    )


def figure(what, value, show, target=None):
    """A row with one figure. A target is a comparison and a bound: `("<", 2e-3)`."""
    return Row(what, show(value), target=_verdict(value, target, show))


def peak_allocation(fn):
    """The most bytes that Python and NumPy had allocated at once during `fn()`."""
    tracemalloc.start()
    try:
        fn()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def seconds(value):
    return _scaled(value, [(1, "s"), (1e-3, "ms"), (1e-6, "µs")])


def size(value):
    return _scaled(value, [(1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")])


def print_table(rows, header=("Measure", "Ours", "Peer", "Times as fast (range)", "Target")):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)


def _scaled(value, units):
    scale, unit = next((pair for pair in units if abs(value) >= pair[0]), units[-1])
    return f"{float(f'{value / scale:.3g}'):g} {unit}"


def _verdict(value, target, show):
    if target is None:
        return ""
    test, bound = target
    return f"{test} {show(bound)}: {'met' if meets(value, target) else '**missed**'}"
