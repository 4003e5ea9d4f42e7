"""What devices do together, each with the plain NumPy that says what it must give."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import parallel_device as pdev


class Operation(NamedTuple):
    run: Callable  # on a device, from its own array
    oracle: Callable  # from the stack of all arrays and a rank


def reduce_in_place(x):
    x = x.copy()
    pdev.all_reduce(x, out=x)
    return x


def reduce_tree(x):
    tree = pdev.all_reduce({"plus": x, "minus": [-x]}, "max")
    return tree["plus"] + tree["minus"][0]


def pass_round(x):
    rank, size = pdev.rank(), pdev.size()
    if rank % 2:  # so that nothing relies on buffering
        received = pdev.recv(rank - 1)
    pdev.send(x, (rank + 1) % size)
    return received if rank % 2 else pdev.recv((rank - 1) % size)


def shard(x, xs, rank):
    return np.array_split(x, len(xs))[rank]


OPERATIONS = {
    "all_reduce": Operation(lambda x: pdev.all_reduce(x), lambda xs, rank: xs.sum(0)),
    "all_reduce in place": Operation(reduce_in_place, lambda xs, rank: xs.sum(0)),
    "all_reduce of a tree": Operation(reduce_tree, lambda xs, rank: np.ptp(xs, axis=0)),
    "all_gather": Operation(pdev.all_gather, lambda xs, rank: xs.ravel()),
    "all_to_all": Operation(
        pdev.all_to_all, lambda xs, rank: np.concatenate([shard(x, xs, rank) for x in xs])
    ),
    "broadcast": Operation(lambda x: pdev.broadcast(x, root=1), lambda xs, rank: xs[1]),
    "reduce_scatter": Operation(pdev.reduce_scatter, lambda xs, rank: shard(xs.sum(0), xs, rank)),
    "scan": Operation(pdev.scan, lambda xs, rank: xs[: rank + 1].sum(0)),
    "shift": Operation(pdev.shift, lambda xs, rank: xs[rank - 1]),
    "send and recv": Operation(pass_round, lambda xs, rank: xs[rank - 1]),
}
