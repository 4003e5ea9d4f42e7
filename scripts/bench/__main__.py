"""Run the benchmark suites, and print Markdown tables for each."""

import argparse
import importlib
import platform
import signal
from pathlib import Path

import numpy as np
from harness import print_table
from peers.options import add_options

from parallel_device.rules.cores import available_cores

SUITES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*"))

parser = argparse.ArgumentParser(prog="scripts/bench/run", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}")
add_options(parser)
options = parser.parse_args()
chosen = options.suites or SUITES
if unknown := set(chosen) - set(SUITES):
    parser.error(f"no suite {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")

signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the peers are ended too
print(f"{available_cores()} cores, Python {platform.python_version()}, NumPy {np.__version__}")
for name in chosen:
    suite = importlib.import_module(f"bench_{name}")
    print(f"\n## {name}: {suite.__doc__.splitlines()[0]}\n", flush=True)
    if hasattr(suite, "report"):  # its tables have a shape of their own
        suite.report(options)
    else:
        print_table(suite.rows())
