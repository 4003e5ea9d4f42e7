"""Collectives that combine values."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from device_thread.errors import InvalidArgumentError
from parallel_device.rules import agreement, arrays, buffers
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.folding import fold_for
from parallel_device.rules.leaves import SCALARS, Array, Leaf
from parallel_device.rules.operators import EXACT, UFUNCS
from parallel_device.rules.phantom import Phantom
from parallel_device.rules.rule import Computation, Rule

_SAME_SHAPE = "Every device must pass the same shape. To join different lengths, use all_gather."


@dataclass(slots=True)
class Reduction(Rule):
    """A rule that folds the members' values with `op`."""

    op: str

    def total(self, column: Sequence[Leaf], meeting: Computation) -> Leaf:
        """The fold of the whole column."""
        first = column[0]
        if type(first) in SCALARS:
            if self._is_exact(column):
                return functools.reduce(EXACT[self.op], column)
            return self.total(_numbers(column), meeting).item()
        for leaf in column:
            if leaf.shape != first.shape:
                agreement.same_shape(column, _SAME_SHAPE)
        fold = fold_for(self.op, first.dtype)
        if isinstance(first, Phantom):
            return first.astype(fold.dtype)
        values, weights = weighted(column, meeting.prepared) if meeting.prepared else (column, None)
        if first.nbytes <= fold.most_at_once or (
            meeting.offers[0].structure is None and arrays.is_solo(first, 1 + len(values))
        ):
            return fold.whole(values, weights)
        total, window = arrays.allocate(first.shape, fold.dtype)
        fold.in_slices([window], values, weights, meeting.jobs)
        return total

    def _is_exact(self, column: Sequence[Leaf]) -> bool:
        """Python ints are folded as Python ints, so that they never wrap round."""
        return type(column[0]) is int and self.op in EXACT


@dataclass(slots=True)
class AllReduce(Reduction):
    """`[functools.reduce(ufunc, xs)] * n`."""

    name = "all_reduce"

    def prepare(self, meeting: Computation) -> None:
        for offer in meeting.offers:
            if offer.out is not None:
                meeting.has_out = True
            if offer.own is not None and meeting.prepared is None:
                meeting.prepared = self._weights(meeting)
        if meeting.has_out:
            buffers.keep_apart(meeting.offers)

    def _weights(self, meeting: Computation) -> list[float]:
        weights = [offer.own for offer in meeting.offers]
        if None in weights:
            sides = ["no weight" if weight is None else "a weight" for weight in weights]
            raise DisagreementError("weight", sides, "Pass a weight on every device or on none.")
        if not any(weights):
            raise InvalidArgumentError(
                "in all_reduce, weight is 0 on every device, so there is no mean. "
                "At least one device must have a positive weight."
            )
        return weights

    def apply(self, column: Sequence[Leaf], meeting: Computation) -> Sequence[Leaf]:
        if meeting.has_out and type(column[0]) is not Phantom:
            return self._apply_with_out(column, meeting)
        return [self.total(column, meeting)] * meeting.size

    def _apply_with_out(self, column: Sequence[Array], meeting: Computation) -> Sequence[Leaf]:
        # No buffer is written before the jobs run, and by then every small leaf has been read.
        agreement.same_shape(column, _SAME_SHAPE)
        fold = fold_for(self.op, column[0].dtype)
        outs = [None if offer.out is None else offer.out[meeting.index] for offer in meeting.offers]
        targets = [out for out in outs if out is not None]
        values, weights = weighted(column, meeting.prepared)
        total = None
        if column[0].nbytes > fold.most_at_once:
            if len(targets) < len(outs):
                total, window = arrays.allocate(column[0].shape, fold.dtype)
                targets.insert(0, window)
            fold.in_slices(targets, values, weights, meeting.jobs)
        else:
            total = fold.whole(values, weights)
            for out in targets:
                arrays.fill(out, total, meeting.jobs)
        return [total if out is None else out for out in outs]


ALL_REDUCE = {op: AllReduce(op) for op in UFUNCS}
"""One rule for each operator, so that the commonest call matches by identity."""


@dataclass(slots=True)
class Reduce(Reduction):
    """`functools.reduce(ufunc, xs)` on the root."""

    name = "reduce"
    root: int

    def receiver(self) -> int:
        return self.root

    def apply(self, column: Sequence[Leaf], meeting: Computation) -> Sequence[Leaf]:
        return [self.total(column, meeting)] * meeting.size


@dataclass(slots=True)
class ReduceScatter(Reduction):
    """`np.array_split(functools.reduce(ufunc, xs), n, axis)`."""

    name = "reduce_scatter"
    axis: int

    def apply(self, column: Sequence[Leaf], meeting: Computation) -> Sequence[Leaf]:
        total = self.total(column, meeting)
        return arrays.shards(total, agreement.axis_of(column[0], self.axis), meeting.size)


@dataclass(slots=True)
class Scan(Reduction):
    """`[functools.reduce(ufunc, xs[: i + 1]) for i in range(n)]`."""

    name = "scan"

    def apply(self, column: Sequence[Leaf], meeting: Computation) -> Sequence[Leaf]:
        if type(column[0]) in SCALARS:
            if self._is_exact(column):
                return list(itertools.accumulate(column, EXACT[self.op]))
            return [prefix.item() for prefix in self.apply(_numbers(column), meeting)]
        if isinstance(column[0], Phantom):
            return [self.total(column, meeting)] * meeting.size
        agreement.same_shape(column, _SAME_SHAPE)
        fold = fold_for(self.op, column[0].dtype)
        return [arrays.freeze(prefix) for prefix in fold.prefixes(column)]


def _numbers(column: Sequence[Leaf]) -> Sequence[Array]:
    """Python scalars as arrays. Ints get here only for a mean, which is a float."""
    if type(column[0]) is int:
        column = [float(value) for value in column]
    return [np.asarray(value) for value in column]


def weighted(
    column: Sequence[Array], weights: Sequence[float] | None
) -> tuple[Sequence[Array], Sequence[float] | None]:
    """The values that count, and their weights. Weight 0 drops a value, even its NaNs."""
    if weights is None:
        return column, None
    # Scaling by a power of two changes no bits, and keeps extreme weights from overflowing.
    exponent = math.frexp(max(weights))[1]
    values = list(itertools.compress(column, weights))
    return values, [math.ldexp(weight, -exponent) for weight in weights if weight]
