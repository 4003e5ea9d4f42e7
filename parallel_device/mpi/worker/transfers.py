"""Moving arrays between workers through MPI, unpickled. It begins only once all have agreed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device.mpi.wire.pieces import Orders, Piece
from parallel_device.rules import arrays, reductions
from parallel_device.rules.folding import fold_for
from parallel_device.rules.leaves import Array, Leaf
from parallel_device.rules.mesh import Group

_MOST_BYTES = 1 << 30  # in one MPI message, whose count may be a C int


class Exchange:
    """Sends and receives that run together. Between two ranks they match in order."""

    def __init__(self, world: Any, tag: int) -> None:
        self._world = world
        self._tag = tag
        self._requests: list[Any] = []
        self._copies: list[tuple[Array, Array]] = []

    def send(self, rank: int, array: Array) -> None:
        """Start sending an array."""
        for block in _blocks(np.ascontiguousarray(array)):
            self._requests.append(self._world.Isend(block, rank, self._tag))

    def receive(self, rank: int, target: Array) -> None:
        """Start filling an array."""
        if not target.flags.c_contiguous:
            self._copies.append((target, np.empty(target.shape, target.dtype)))
            target = self._copies[-1][1]
        for block in _blocks(target):
            self._requests.append(self._world.Irecv(block, rank, self._tag))

    def finish(self) -> None:
        """Wait for all that has been started."""
        if self._requests:
            self._requests[0].Waitall(self._requests)
        for target, received in self._copies:
            np.copyto(target, received)
        self._requests, self._copies = [], []

    def assemble(self, piece: Piece, leaves: Sequence[Leaf]) -> Array:
        """The array of a recipe, which is whole after `finish`. `leaves` are this rank's own."""
        array, window = arrays.allocate(piece.shape, piece.dtype)
        parts = piece.parts or [piece]
        targets = arrays.cut(window, piece.axis, [part.shape[piece.axis] for part in parts])
        for part, target in zip(parts, targets, strict=True):
            if part.source is None:
                target[...] = np.zeros((), piece.dtype)
            elif part.source.rank == self._world.rank and leaves:
                self._copies.append((target, part.source.take(leaves)))
            else:
                self.receive(part.source.rank, target)
        return array


def reduce(
    world: Any, orders: Orders, rule: Any, group: Group, x: Array, out: Array | None
) -> Array | None:
    """One leaf of a reduction. Each member folds one slice of everybody's, in group order."""
    exchange, position = Exchange(world, orders.tag), group.positions[world.rank]
    others = [(i, rank) for i, rank in enumerate(group.ranks) if i != position]
    fold = fold_for(rule.op, x.dtype)
    scatters = isinstance(rule, reductions.ReduceScatter)
    if scatters:
        slices = arrays.shards(x, rule.axis % x.ndim, group.size)
    else:
        slices = arrays.shards(np.ascontiguousarray(x).reshape(-1), 0, group.size)
    values = [slices[position]] * group.size
    for i, rank in others:
        values[i] = np.empty(slices[position].shape, x.dtype)
        exchange.receive(rank, values[i])
        exchange.send(rank, slices[i])
    exchange.finish()
    if scatters:
        return fold.whole(values)

    receiver = rule.receiver()
    receives = receiver in (None, position)
    result, targets = None, [np.empty(0)] * group.size
    if receives:
        direct = out is not None and out.flags.c_contiguous
        result, window = (out, out) if direct else arrays.allocate(x.shape, fold.dtype)
        assert window is not None
        targets = arrays.shards(window.reshape(-1), 0, group.size)
    if isinstance(rule, reductions.Scan):
        totals = fold.prefixes(values)
    elif receives and not (position > 1 and arrays.may_alias(targets[position], x)):
        fold.into(targets[position], *reductions.weighted(values, orders.weights))
        totals = [targets[position]] * group.size
    else:
        totals = [fold.whole(*reductions.weighted(values, orders.weights))] * group.size
    for i, rank in others:
        if receives:
            exchange.receive(rank, targets[i])
        if receiver in (None, i):
            exchange.send(rank, totals[i])
    exchange.finish()
    if receives and totals[position] is not targets[position]:
        np.copyto(targets[position], totals[position])
    return result


def _blocks(array: Array) -> list[Array]:
    data = array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)
    return [data[start : start + _MOST_BYTES] for start in range(0, data.size, _MOST_BYTES)]
