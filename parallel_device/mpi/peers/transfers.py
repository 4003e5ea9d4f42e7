"""Carrying out a collective on one large array, once all members have agreed on it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from parallel_device.mpi.peers import pieces
from parallel_device.mpi.peers.links import Link
from parallel_device.mpi.peers.network import Transfer, as_bytes
from parallel_device.mpi.peers.pieces import Piece, Source
from parallel_device.rules import aliasing, arrays, assertions, exchanges, movements, reductions
from parallel_device.rules.folding import Fold
from parallel_device.rules.leaves import Array
from parallel_device.rules.rule import Computation, Offer, check, compute

Move: TypeAlias = Callable[[Any, Array | None], Transfer[Any]]
"""It takes this member's array and perhaps a buffer for the result, and gives the result."""


def plan(link: Link, offers: Sequence[Offer]) -> Move:
    """This member's part in a collective whose offers have one piece each. It raises as `check`."""
    computation = check(offers)
    [(given, column, _)] = computation.checked
    move, dtype = _move_for(link, computation), column[0].dtype
    if all(leaf.dtype == dtype for leaf in given):
        return move
    return lambda x, out: move(x.astype(dtype, copy=False), out)  # text, at the widest width


def _move_for(link: Link, computation: Computation) -> Move:
    offers, [(_, column, checked)] = computation.offers, computation.checked
    rule, first = offers[0].rule, column[0]
    if isinstance(rule, reductions.Reduction):
        # A member that folds one element more than the others receives that from each of them.
        widest = max(first.dtype.itemsize, checked.dtype.itemsize)
        link = link.for_buffers_of(2 * widest * (first.size + link.size))
        return _Reduction(link, rule, checked, computation.weights, first).run
    if isinstance(rule, assertions.AssertReplicated):
        return partial(_compare, link.for_buffers_of(first.nbytes * link.size))
    if isinstance(rule, exchanges.AllToAll):  # its plan says what to send, and more quickly
        for position in link.others():
            offers[position].is_remote = True
    compute(computation)
    result = offers[link.position].result
    if type(rule) is movements.Broadcast:
        return partial(_broadcast, link.for_buffers_of(result.nbytes), result, rule.root)
    if type(rule) is movements.AllGather and result.axis == 0:
        sizes = [part.nbytes for part in result.parts]
        return partial(_all_gather, link.for_buffers_of(result.nbytes), result, sizes)
    if not isinstance(rule, exchanges.AllToAll):
        sends = pieces.wanted_from(link.position, [offer.result for offer in offers])
        return partial(_follow_recipe, link, result, sends)
    split, concat, counts, _ = checked
    sent = exchanges.as_lengths(counts[link.position], link.size)
    if split or concat:
        outgoing: list[Any] = arrays.cut(column[link.position], split, sent)
        sends = [(other, outgoing[other].source) for other in link.others() if sent[other]]
        return partial(_follow_recipe, link, result, sends)
    row_bytes = first.dtype.itemsize * math.prod(first.shape[1:])
    table = np.array([exchanges.as_lengths(row, link.size) for row in counts]) * row_bytes
    link = link.for_buffers_of(max(table.sum(0).max(), table.sum(1).max()))
    position = link.position
    return partial(_all_to_all, link, result, table[position].tolist(), table[:, position].tolist())


def _follow_recipe(
    link: Link, recipe: Piece | None, sends: list[tuple[int, Source]], x: Array, _: object
) -> Transfer[Array | None]:
    """Any movement at all, from member to member."""
    requests = [request for to, source in sends for request in link.send(to, source.take(x))]
    if recipe is None:
        yield requests
        return None
    result, window = arrays.allocate(recipe.shape, recipe.dtype)
    parts, copies = recipe.parts or [recipe], []
    targets = arrays.cut(window, recipe.axis, [part.shape[recipe.axis] for part in parts])
    for part, target in zip(parts, targets, strict=True):
        if part.source is None:
            target[...] = np.zeros((), recipe.dtype)
        elif part.source.member == link.position:
            target[...] = part.source.take(x)
        elif target.flags.c_contiguous:
            requests += link.receive(part.source.member, target)
        else:
            copies.append((target, np.empty(target.shape, target.dtype)))
            requests += link.receive(part.source.member, copies[-1][1])
    yield requests
    for target, received in copies:
        target[...] = received
    return result


def _broadcast(link: Link, recipe: Piece, root: int, x: Array, _: object) -> Transfer[Array]:
    result, window = arrays.allocate(recipe.shape, recipe.dtype)
    if link.position == root:
        yield from _while_copying(link.broadcast(x, root), window, x)
    else:
        yield link.broadcast(window, root)
    return result


def _all_gather(
    link: Link, recipe: Piece, sizes: list[int], x: Array, _: object
) -> Transfer[Array]:
    result, window = arrays.allocate(recipe.shape, recipe.dtype)
    _own_part(link, as_bytes(window), sizes)[...] = as_bytes(x)
    yield link.all_gather(window, sizes)
    return result


def _all_to_all(
    link: Link, recipe: Piece, sent: list[int], received: list[int], x: Array, _: object
) -> Transfer[Array]:
    result, window = arrays.allocate(recipe.shape, recipe.dtype)
    x, window = as_bytes(x), as_bytes(window)
    requests = link.all_to_all(x, sent, window, received)
    own = _own_part(link, window, received), _own_part(link, x, sent)
    yield from _while_copying(requests, *own)
    return result


def _own_part(link: Link, data: Array, sizes: list[int]) -> Array:
    start = sum(sizes[: link.position])
    return data[start : start + sizes[link.position]]


def _while_copying(requests: list[Any], target: Array, source: Array) -> Transfer[None]:
    if requests:
        requests[0].Test()  # some MPIs send nothing until they are asked
    target[...] = source
    yield requests


def _compare(link: Link, x: Array, _: object) -> Transfer[list[Array] | None]:
    """`None` if all members' arrays are alike. If not, all of them, for the rule to explain."""
    first = np.empty(x.shape, x.dtype) if link.position else x
    yield link.broadcast(first, 0)
    differs = np.full(link.size, assertions.differences(x, first).any())
    yield link.all_gather(differs, [1] * link.size)
    if not differs.any():
        return None
    column = np.empty((link.size, *x.shape), x.dtype)
    column[link.position] = x
    yield link.all_gather(column, [x.nbytes] * link.size)
    return list(column)


class _Reduction:
    """Each member folds one slice of everybody's array in group order, as threads do."""

    def __init__(
        self, link: Link, rule: reductions.Reduction, fold: Fold, weights: Any, x: Piece
    ) -> None:
        self._link, self._rule, self._fold, self._weights = link, rule, fold, weights
        self._axis = rule.axis % x.ndim if isinstance(rule, reductions.ReduceScatter) else None
        length = x.size if self._axis is None else x.shape[self._axis]
        self._lengths = arrays.even_counts(length, link.size)
        self._own = slice(*arrays.shard_bounds(length, link.size, link.position))
        self._sent = [x.nbytes // length * each for each in self._lengths]
        self._totals = [fold.dtype.itemsize * each for each in self._lengths]

    def run(self, x: Array, out: Array | None) -> Transfer[Array | None]:
        link, fold, position = self._link, self._fold, self._link.position
        rows = x.ravel() if self._axis is None else np.moveaxis(x, self._axis, 0)
        own = rows[self._own]
        _, received = arrays.allocate((link.size, *own.shape), x.dtype)
        yield link.all_to_all(rows, self._sent, received, [own.nbytes] * link.size)
        values = list(received)
        values[position] = own
        if self._axis is not None:
            return fold.whole([np.moveaxis(value, 0, self._axis) for value in values])
        root = self._rule.receiver()
        if root not in (None, position):
            yield link.send(root, fold.whole(values))
            return None
        is_direct = out is not None and out.flags.c_contiguous
        result, window = (out, out) if is_direct else arrays.allocate(x.shape, fold.dtype)
        assert window is not None
        flat = window.reshape(-1)
        target = flat[self._own]
        if isinstance(self._rule, reductions.Scan):
            prefixes = np.stack(fold.prefixes(values))
            target[...] = prefixes[position]
            yield link.all_to_all(prefixes, [target.nbytes] * link.size, flat, self._totals)
            return result
        terms, weights = reductions.weighted(values, self._weights)
        # Only the first two values are sure to be read before the total is written.
        if position > 1 and aliasing.may_alias(target, x):
            target[...] = fold.whole(terms, weights)
        else:
            fold.into(target, terms, weights)
        if root is None:
            yield link.all_gather(flat, self._totals)
        else:
            parts = arrays.cut(flat, 0, self._lengths)
            yield [each for other in link.others() for each in link.receive(other, parts[other])]
        return result
