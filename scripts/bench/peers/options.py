"""The command-line options that narrow the suite."""

import argparse
from pathlib import Path

from harness import ROUNDS

from peers.cases import MEASURES, SIZES

PEERS = ["tensorflow", "jax", "pool", "gloo", "mpi", "bare"]


def add_options(parser):
    group = parser.add_argument_group("options of the peers suite (lists take commas)")
    _add_list(group, "--measures", [*MEASURES, "import"])
    _add_list(group, "--sizes", list(SIZES))
    _add_list(group, "--peers", PEERS)
    group.add_argument("--devices", type=counts, default=[2, 8], metavar="2,8")
    group.add_argument("--rounds", type=count, default=ROUNDS, metavar=str(ROUNDS))
    group.add_argument("--chart", type=Path, metavar="PATH", help="draw all-reduce, as an SVG file")


def count(text, least=1):
    if int(text) < least:
        raise ValueError(text)
    return int(text)


def counts(text):
    return [count(part, least=2) for part in text.split(",")]


def _add_list(group, flag, choices):
    def subset(text):
        names = set(text.split(",")) - {""}
        if unknown := names - set(choices):
            raise argparse.ArgumentTypeError(f"no {min(unknown)}; choose from {', '.join(choices)}")
        return [name for name in choices if name in names]

    group.add_argument(flag, type=subset, default=choices, metavar=",".join(choices))
