"""All-reduce time against size, with a panel for each number of devices."""

import statistics

import matplotlib
from harness import seconds
from matplotlib.figure import Figure

from peers.cases import binary_size

LINES = {  # dashed lines include one dispatch
    "ours": ("Ours, execute", "#0072b2", "--o"),
    "tensorflow": ("TensorFlow", "#e69f00", "--s"),
    "jax": ("JAX", "#009e73", "--^"),
    "ours shared": ("Ours, shared", "#0072b2", "-o"),
    "ours out=": ("Ours, out=", "#56b4e9", "-o"),
    "gloo": ("gloo", "#d55e00", "-v"),
    "mpi": ("MPICH", "#cc79a7", "-D"),
    "bare": ("Bare threads, shared", "#777777", "-x"),
}


def draw(results, path):
    cases = [case for case in results if case.measure == "all_reduce"]
    if not cases:
        raise SystemExit("--chart needs the measure all_reduce")
    counts = sorted({case.devices for case in cases})
    figure = Figure(figsize=(2 + 4 * len(counts), 4.4), layout="constrained")
    panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
    for panel, count in zip(panels, counts, strict=True):
        _draw_panel(panel, {case.nbytes: results[case] for case in cases if case.devices == count})
        panel.set_title(f"{count} devices")
    panels[0].set_ylabel("Time of one all-reduce (lower is better)")
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside right center",
        title="Dashed: from the host\nSolid: inside a rank",
        frameon=False,
        handlelength=3,
    )
    with matplotlib.rc_context({"svg.hashsalt": "peers"}):  # the same figures give the same file
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


def _draw_panel(panel, by_size):
    for column, (label, colour, style) in LINES.items():
        if all(column in times for times in by_size.values()):
            medians = [statistics.median(times[column]) for times in by_size.values()]
            width = 2.2 if column.startswith("ours") else 1.2
            panel.loglog(list(by_size), medians, style, color=colour, label=label, lw=width, ms=4)
    panel.set_xticks(list(by_size), map(binary_size, by_size), rotation=45, ha="right")
    panel.yaxis.set_major_formatter(lambda value, _: seconds(value))
    panel.minorticks_off()
    panel.grid(color="#e5e5e5")
    panel.spines[["top", "right"]].set_visible(False)
