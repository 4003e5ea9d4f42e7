"""Stand-ins for large arrays, from which the host learns how their data must move.

The host applies each collective's own rule to them. What comes out is the result's recipe.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device.rules import trees
from parallel_device.rules.leaves import Leaf
from parallel_device.rules.phantom import Phantom
from parallel_device.rules.rule import Offer, Rule

RIDES_BYTES = 32 << 10
"""An array up to this size travels with the header."""


class Source(NamedTuple):
    """Part of one member's leaf."""

    rank: int
    leaf: int
    cuts: tuple[Any, ...] = ()

    def take(self, leaves: Sequence[Leaf]) -> Leaf:
        """The part, given that member's leaves."""
        part = leaves[self.leaf]
        for cut in self.cuts:
            part = part[cut]
        return part


class Piece(Phantom):
    """An array that is a source's data, or zeros, or other pieces joined along an axis."""

    __slots__ = ("axis", "parts", "source")

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        source: Source | None = None,
        parts: Sequence[Piece] = (),
        axis: int = 0,
    ) -> None:
        self._shape, self._dtype = tuple(shape), dtype
        self.source, self.parts, self.axis = source, parts, axis

    def __getitem__(self, index: Any) -> Piece:
        assert self.source is not None
        source = self.source._replace(cuts=(*self.source.cuts, index))
        return Piece(super().__getitem__(index).shape, self._dtype, source)

    def __reduce__(self) -> Any:
        return Piece, (self._shape, self._dtype, self.source, self.parts, self.axis)

    def _zeros(self, shape: Sequence[int], dtype: Any) -> Piece:
        return Piece(shape, dtype)

    def _joined(self, parts: Sequence[Any], axis: int, shape: Sequence[int]) -> Piece:
        return Piece(shape, self._dtype, None, parts, axis)


class Orders(NamedTuple):
    """What a member must do through MPI, now that all have agreed."""

    tag: int
    sends: list[tuple[int, Source]]  # to which rank, and what
    reduced: list[int]  # the leaves to reduce
    weights: list[float] | None


def headers(rank: int, leaves: Sequence[Leaf], rule: Rule | None = None) -> list[Leaf]:
    """The leaves, with a piece for each that is too large to ride along."""
    return [
        Piece(leaf.shape, leaf.dtype, Source(rank, index)) if _is_large(leaf, rule) else leaf
        for index, leaf in enumerate(leaves)
    ]


def even_out(ranks: Sequence[int], offers: Sequence[Offer]) -> list[int]:
    """Where one member's leaf is a piece, make everybody's one. Return those leaves' indices."""
    large = {i for offer in offers for i, leaf in enumerate(offer.leaves) if type(leaf) is Piece}
    for rank, offer in zip(ranks, offers, strict=True):
        for index, leaf in enumerate(offer.leaves if large else ()):
            if index in large and type(leaf) is np.ndarray:
                offer.leaves[index] = Piece(leaf.shape, leaf.dtype, Source(rank, index))
    return sorted(large)


def sends(ranks: Sequence[int], offers: Sequence[Offer]) -> dict[int, list[tuple[int, Source]]]:
    """By rank, what it must send for the members' results, in the order that they expect."""
    found: dict[int, list[tuple[int, Source]]] = {rank: [] for rank in ranks}
    for rank, offer in zip(ranks, offers, strict=True):
        for leaf in trees.flatten(offer.result)[0]:
            for part in (leaf.parts or [leaf]) if type(leaf) is Piece else ():
                if part.source is not None and part.source.rank != rank:
                    found[part.source.rank].append((rank, part.source))
    return found


def _is_large(leaf: Leaf, rule: Rule | None) -> bool:
    if type(leaf) is not np.ndarray or leaf.nbytes <= RIDES_BYTES or not leaf.ndim:
        return False
    # These need whole arrays in one place: to name an element, and to round as on threads.
    whole = rule is not None and (
        rule.name == "assert_replicated"
        or (getattr(rule, "op", None) == "prod" and leaf.dtype.kind == "c")
    )
    return not whole and not leaf.dtype.hasobject
