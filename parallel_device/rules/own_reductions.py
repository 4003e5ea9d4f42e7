"""Reductions whose operator is the user's own code. One member calls it, on all members' values.

A column is either the members' whole values, pickled, or one leaf of each for a ufunc.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from device_thread.errors import InvalidArgumentError
from parallel_device.rules import agreement, arrays, trees
from parallel_device.rules.leaves import SCALARS, Leaf, UnfitLeafError
from parallel_device.rules.objects import Pickled, pickled
from parallel_device.rules.reductions import SAME_SHAPE
from parallel_device.rules.rule import Computation, Rule


@dataclass(frozen=True, slots=True)
class OwnReduction(Rule):
    """What these reductions share."""

    op: str = field(compare=False)  # the operator's name
    code: str  # what members must agree on

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in Rule.options(self).items() if name != "code"}

    def check(self, column: Sequence[Leaf], computation: Computation) -> None:
        agreement.same_shape(column, SAME_SHAPE)

    def _kept(self, total: Any, given: Leaf) -> Leaf:
        """A total in the form of a member's leaf, which no later call of the function can reach."""
        if type(given) is not Pickled:
            array = arrays.freeze(np.array(total))
            return array.item() if type(given) in SCALARS else array
        return pickled(total, f"in {self.name}, the result of op")


@dataclass(frozen=True, slots=True)
class AllReduce(OwnReduction):
    """`[functools.reduce(function, xs)] * n`."""

    name = "all_reduce"

    def compute(self, column: Sequence[Leaf], plan: None, computation: Computation) -> list[Leaf]:
        return [self._kept(_total(column, computation), column[0])] * computation.size


@dataclass(frozen=True, slots=True)
class Reduce(OwnReduction):
    """`functools.reduce(function, xs)` on the root."""

    name = "reduce"
    has_root = True
    root: int

    def receiver(self) -> int:
        return self.root

    def compute(self, column: Sequence[Leaf], plan: None, computation: Computation) -> list[Leaf]:
        if computation.offers[self.root].is_remote:
            return [None] * computation.size
        return [self._kept(_total(column, computation), column[0])] * computation.size


@dataclass(frozen=True, slots=True)
class Scan(OwnReduction):
    """`itertools.accumulate(xs, function)`."""

    name = "scan"

    def compute(self, column: Sequence[Leaf], plan: None, computation: Computation) -> list[Leaf]:
        function, (total, *others) = _function(computation), _values(column)
        prefixes = [self._kept(total, column[0])]
        for value in others:  # `accumulate` would take the function's `StopIteration` for its end
            total = function(total, value)
            prefixes.append(self._kept(total, column[0]))
        return prefixes


@dataclass(frozen=True, slots=True)
class ReduceScatter(OwnReduction):
    """`np.array_split(functools.reduce(function, xs), n, axis)`, for each leaf of the total."""

    name = "reduce_scatter"
    axis: int

    def compute(self, column: Sequence[Leaf], plan: None, computation: Computation) -> list[Leaf]:
        total = _total(column, computation)
        leaves, structure, restorers = trees.take_apart(total, "the result of op")
        try:
            axes = [agreement.axis_of(leaf, self.axis) for leaf in leaves]
        except UnfitLeafError as unfit:
            raise InvalidArgumentError(f"in {self.name}, the result of op {unfit}") from None
        shards = list(map(arrays.shards, leaves, axes, itertools.repeat(computation.size)))
        parts = ([each[position] for each in shards] for position in range(computation.size))
        results = (trees.restored(trees.unflatten(structure, part), restorers) for part in parts)
        return [self._kept(result, column[0]) for result in results]


def _total(column: Sequence[Leaf], computation: Computation) -> Any:
    return functools.reduce(_function(computation), _values(column))


def _function(computation: Computation) -> Callable[[Any, Any], Any]:
    return next(offer.function for offer in computation.offers if offer.function is not None)


def _values(column: Sequence[Leaf]) -> Iterator[Any]:
    return (leaf.load() if type(leaf) is Pickled else leaf for leaf in column)
