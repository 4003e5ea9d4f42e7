"""Eleven mistakes on two devices, and what each library makes of them."""

import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

from failures.mistakes import MISTAKES
from failures.observe import LIMIT, check_controls, observe
from harness import print_table

COLUMNS = {
    "Ours": ("ours", {}),
    "TensorFlow": ("tensorflow", {}),
    "JAX": ("jax", {}),
    "gloo": ("gloo", {"TORCH_DISTRIBUTED_DEBUG": "OFF"}),
    "gloo, debug mode": ("gloo", {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}),
    "mpi4py": ("mpi", {}),
    "Pool with a barrier": ("pool", {}),
}
AT_ONCE = 3  # most of the time goes in waiting for hangs
LEGEND = f"""\
- **pass**: an exception on at least one device, and then a right all-reduce on the same devices.
- error, unusable: an exception, but another rank is stuck, or the next all-reduce fails.
- masked error: an exception that does not mention the cause.
- no error: every device returned as if all were well.
- hang: no answer in {LIMIT} s. Timeouts are left at each library's default.
- crash: a process died.
- n/a: the library has no such call.

The swapped all-reduces have one shape, and are named where a library allows it: by our `label=`,
and by TensorFlow's instance key. Without names, ours gives no error either. Debug mode is
`TORCH_DISTRIBUTED_DEBUG=DETAIL`."""


def report(options):
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(lambda column: check_controls(*column), COLUMNS.values()))
        cells = [(mistake, column) for mistake in MISTAKES for column in COLUMNS]
        outcomes = dict(zip(cells, pool.map(outcome, cells), strict=True))

    def total(column):
        seen = [outcomes[mistake, column] for mistake in MISTAKES]
        return f"{seen.count('pass')} of {len(seen) - seen.count('n/a')}"

    rows = [[m, *(outcomes[m, c].replace("pass", "**pass**") for c in COLUMNS)] for m in MISTAKES]
    print_table([*rows, ["Passes", *map(total, COLUMNS)]], ["Mistake", *COLUMNS])
    print(f"\n{LEGEND}")


def outcome(cell):
    mistake, column = cell
    seen, evidence = observe(*COLUMNS[column], MISTAKES[mistake])
    print(f"{mistake}, {column}: {seen}. {textwrap.shorten(evidence, 600)}", file=sys.stderr)
    return seen
