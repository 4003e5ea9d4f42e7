"""All the times in one table, with each peer beside the form of ours that it is like."""

import statistics

from harness import print_table, ratios, seconds

from peers.cases import MEASURES
from peers.targets import is_missed

TITLES = {
    "ours": "Ours, `execute`",
    "tensorflow": "TensorFlow",
    "jax": "JAX",
    "pool": "Thread pool",
    "ours shared": "Ours, in a step",
    "gloo": "gloo",
    "mpi": "MPICH",
    "bare": "Bare threads",
}
LEGEND = """\
Medians. In brackets is the peer's time divided by ours, so above 1 we are faster; bold misses a
target. TensorFlow, JAX and the pool are timed from the host, and compared with `execute`. The
others are timed inside running ranks, and compared with ours in a step. Two figures are for a
shared result / a buffer on each device (`out=`, in place if that is faster). A size is that of
one device's result, in float32."""


def print_matrix(results, peers, reasons):
    columns = [name for name in TITLES if name in peers or name.startswith("ours")]
    rows = []
    for case, times in results.items():
        rows.append([str(case), str(case.devices), *(_cell(case, times, c) for c in columns)])
        if "50 calls" in times:
            apart = _figures(case, times, ["50 calls"], [("50 calls", "ours shared")])
            cells = [apart if column == "ours shared" else "" for column in columns]
            rows.append(["The same in 50 calls", str(case.devices), *cells])
    print_table(rows, ["Measure", "Devices", *(TITLES[column] for column in columns)])
    print(f"\n{LEGEND}\n")
    gaps = {}
    for (peer, measure), reason in reasons.items():
        gaps.setdefault((peer, reason), []).append(MEASURES[measure].lower())
    for (peer, reason), measures in gaps.items():
        print(f"- {TITLES[peer]}, no figure for {', '.join(measures)}: {reason}.")
    if gaps:
        print()


def _cell(case, times, column):
    if column not in times:
        return "" if column.startswith("ours") else "-"
    match column:
        case "ours":
            return _figures(case, times, ["ours"], [])
        case "ours shared":
            return _figures(case, times, ["ours shared", "ours out="], [])
        case "gloo" | "mpi":
            return _figures(case, times, [column], [(column, "ours shared"), (column, "ours out=")])
        case "bare" if case.measure != "dispatch":
            pairs = [("bare", "ours shared"), ("bare out=", "ours out=")]
            return _figures(case, times, ["bare", "bare out="], pairs)
    return _figures(case, times, [column], [(column, "ours")])


def _figures(case, times, names, pairs):
    def ratio(peer, ours):
        value = statistics.median(ratios(times, peer, ours))
        text = f"{value:.{2 if value < 2 else 1 if value < 10 else 0}f}"
        return f"**{text}**" if is_missed(case, times, peer, ours) else text

    medians = " / ".join(seconds(statistics.median(times[name])) for name in names if name in times)
    compared = " / ".join(ratio(peer, ours) for peer, ours in pairs if ours in times)
    return f"{medians} ({compared})" if compared else medians
