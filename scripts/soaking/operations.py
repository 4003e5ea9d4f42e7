"""What devices do together, each with the plain NumPy that says what it must give."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import parallel_device as pdev

# A poll for a message never sees that its sender has returned, so after so many a device blocks.
POLLS = 20
SUBGROUP = "a subgroup"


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


def neighbours():
    rank, size = pdev.rank(), pdev.size()
    return (rank - 1) % size, (rank + 1) % size


def overlap_collectives(x):
    started = [pdev.start(pdev.all_reduce, x), pdev.start(pdev.all_gather, x)]
    shifted = pdev.shift(x)
    for operation in started[:: -1 if pdev.rank() % 2 else 1]:
        operation.wait()
    return np.concatenate([shifted, *(operation.wait() for operation in started)])


def poll_collective(x):
    scattering = pdev.start(pdev.reduce_scatter, x)
    while not scattering.done():
        pass
    return scattering.wait()


def poll_receive(x):
    left, right = neighbours()
    receiving, sending = pdev.start(pdev.recv, left), pdev.start(pdev.send, x, right)
    any(receiving.done() for _ in range(POLLS))
    sending.wait()
    return receiving.wait()


def take_as_they_come(x):
    """Every device sends to every other, while a collective is under way."""
    rank, size = pdev.rank(), pdev.size()
    others = [other for other in range(size) if other != rank]
    rows = {rank: x}
    pending = {pdev.start(pdev.recv, other): other for other in others}
    pending[pdev.start(pdev.all_reduce, x, "min")] = size
    sends = [pdev.start(pdev.send, x, other) for other in others]
    while operations := list(pending):
        operation = operations[pdev.wait_any(operations)]
        assert operation.done(), "wait_any gave an operation that is not done"
        rows[pending.pop(operation)] = operation.wait()
    for send in sends:
        send.wait()
    return np.stack([rows[row] for row in sorted(rows)])


def probe_any_tag(x):
    """The first element travels as the tag, and the probe's `nbytes` ends the result."""
    left, right = neighbours()
    sending = pdev.start(pdev.send, x[1:], right, tag=int(x[0]))
    looks = (pdev.probe(left, tag=pdev.ANY_TAG, block=False) for _ in range(x[0] % 2 * POLLS))
    found = next(filter(None, looks), None) or pdev.probe(left, tag=pdev.ANY_TAG)
    rest = pdev.recv(found.source, tag=pdev.ANY_TAG)
    sending.wait()
    return np.concatenate([[found.tag], rest, [found.nbytes]])


def cancel_receive(x):
    left, right = neighbours()
    receiving, sending = pdev.start(pdev.recv, left), pdev.start(pdev.send, x, right)
    receiving.done()  # lets the sender run, so that either may win
    received = pdev.recv(left) if receiving.cancel() else receiving.wait()
    sending.wait()
    return received


def alike(rank, size):
    """The ranks that are as odd as `rank`: on four devices an axis of the mesh, and else a list."""
    return list(range(rank % 2, size, 2))


def overlap_groups(x):
    """Two groups that share members, started in different orders."""
    rank, size = pdev.rank(), pdev.size()
    groups = [alike(rank, size), list(reversed(range(size)))]
    order = [1, 0] if rank % 2 else [0, 1]
    started = {i: pdev.start(pdev.all_reduce, x, over=groups[i]) for i in order}
    return np.concatenate([started[0].wait(), started[1].wait()])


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
    "started collectives": Operation(
        overlap_collectives, lambda xs, rank: np.concatenate([xs[rank - 1], xs.sum(0), xs.ravel()])
    ),
    SUBGROUP: Operation(
        lambda x: pdev.all_gather(x, over=alike(pdev.rank(), pdev.size())),
        lambda xs, rank: xs[rank % 2 :: 2].ravel(),
    ),
    "overlapping groups": Operation(
        overlap_groups, lambda xs, rank: np.concatenate([xs[rank % 2 :: 2].sum(0), xs.sum(0)])
    ),
    "a loop on done": Operation(poll_collective, lambda xs, rank: shard(xs.sum(0), xs, rank)),
    "started send and recv": Operation(poll_receive, lambda xs, rank: xs[rank - 1]),
    "wait_any": Operation(take_as_they_come, lambda xs, rank: np.vstack([xs, xs.min(0)])),
    "probe": Operation(probe_any_tag, lambda xs, rank: np.append(xs[rank - 1], xs[0, 1:].nbytes)),
    "cancel": Operation(cancel_receive, lambda xs, rank: xs[rank - 1]),
}
