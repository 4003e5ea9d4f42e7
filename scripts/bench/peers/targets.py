"""The targets, each as a bound on the peer's time divided by ours."""

import statistics
from typing import NamedTuple

from harness import meets, ratios, versus

from peers.cases import MEASURES, SIZED

KIB, MIB = 1 << 10, 1 << 20


class Target(NamedTuple):
    what: str
    measure: str
    peer: str
    ours: str
    bound: tuple
    from_bytes: int = 0

    def covers(self, case, times):
        large = case.nbytes >= self.from_bytes
        return case.measure == self.measure and large and self.peer in times

    def ratio(self, times):
        return statistics.median(ratios(times, self.peer, self.ours))

    def is_met(self, times):
        return meets(self.ratio(times), self.bound)


def _all_reduce(what, *fields):
    return Target(f"All-reduce {what}", "all_reduce", *fields)


TWICE, AHEAD, NEAR = (">=", 2), (">", 1), (">=", 1 / 1.3)
TARGETS = [
    *(
        Target(f"{MEASURES[measure]} ahead of {title}", measure, peer, "ours", AHEAD)
        for measure in ("dispatch", *SIZED)
        for peer, title in [("tensorflow", "TensorFlow"), ("jax", "JAX")]
    ),
    Target("One dispatch in 0.8 of a pool's time", "dispatch", "pool", "ours", (">=", 1 / 0.8)),
    _all_reduce("twice as fast as TensorFlow", "tensorflow", "ours", TWICE),
    _all_reduce("twice as fast as gloo", "gloo", "ours shared", TWICE),
    _all_reduce("with `out=` twice as fast as gloo", "gloo", "ours out=", TWICE),
    _all_reduce("ahead of MPICH from 64 KiB", "mpi", "ours shared", AHEAD, 64 * KIB),
    _all_reduce("with `out=` ahead of MPICH from 64 KiB", "mpi", "ours out=", AHEAD, 64 * KIB),
    _all_reduce("within 1.3 times bare from 1 MiB", "bare", "ours shared", NEAR, MIB),
    _all_reduce(
        "with `out=` within 1.3 times bare from 1 MiB", "bare out=", "ours out=", NEAR, MIB
    ),
    Target("Tree of 50 in a fifth of 50 calls", "tree", "50 calls", "ours shared", (">=", 5)),
]


def is_missed(case, times, peer, ours):
    these = [t for t in TARGETS if (t.peer, t.ours) == (peer, ours) and t.covers(case, times)]
    return not all(target.is_met(times) for target in these)


def rows(results):
    """For each target, its worst case."""
    for target in TARGETS:
        cases = {case: times for case, times in results.items() if target.covers(case, times)}
        if cases:
            case = min(cases, key=lambda case: target.ratio(cases[case]))
            met = sum(map(target.is_met, cases.values()))
            where = ", ".join([*str(case).split(", ")[1:], f"{case.devices} devices"])
            what = f"{target.what} ({met} of {len(cases)}; worst at {where})"
            yield versus(what, cases[case], target.peer, target.bound, target.ours)
