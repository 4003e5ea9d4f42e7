"""`all_to_all`. Among thousands of members most pieces may be empty, and those cost nothing."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import agreement, arrays, trees
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.leaves import Leaf, UnfitLeafError, is_phantom
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Computation, Rule

Counts: TypeAlias = dict[int, int]
"""The length of the piece for each member, in order of position, without those that are 0."""

_SMALL_PIECE = 8 << 10  # bytes, which take less time to copy twice than to cut out


def as_counts(lengths: Sequence[int]) -> Counts:
    """The counts for a list with one length for each member."""
    return dict(itertools.compress(enumerate(lengths), lengths))


def as_lengths(counts: Counts, size: int) -> list[int]:
    """The inverse of `as_counts`."""
    return [counts.get(position, 0) for position in range(size)]


def even(length: int, size: int) -> Counts:
    """The counts into which `np.array_split` cuts."""
    return as_counts(arrays.even_counts(length, min(length, size) or 1))


class Cuts(NamedTuple):
    """The plan of an all-to-all."""

    split: int
    concat: int
    counts: list[Counts]  # by sender
    are_alike: bool


@dataclass(frozen=True, slots=True)
class AllToAll(Rule):
    """`[np.concatenate([pieces(x)[i] for x in xs], concat_axis) for i in range(n)]`."""

    name = "all_to_all"
    split_axis: int
    concat_axis: int

    def check(self, column: Sequence[Leaf], computation: Computation) -> Cuts:
        concat = agreement.same_shape_but_along(column, self.concat_axis, "concat_axis")
        split, size = agreement.axis_of(column[0], self.split_axis, "split_axis"), computation.size
        evenly = {length: even(length, size) for length in {leaf.shape[split] for leaf in column}}
        counts = [
            evenly[leaf.shape[split]] if offer.own is None else offer.own
            for offer, leaf in zip(computation.offers, column, strict=True)
        ]
        are_alike = counts.count(counts[0]) == size
        if split != concat and not are_alike:
            raise DisagreementError(
                "counts",
                [f"counts={checks.shown(as_lengths(row, size))}" for row in counts],
                "Where split_axis and concat_axis differ, every device must cut the same lengths.",
            )
        return Cuts(split, concat, counts, are_alike)

    def compute(self, column: Sequence[Leaf], cuts: Cuts, computation: Computation) -> list[Leaf]:
        first, size = column[0], computation.size
        is_small = type(first) is np.ndarray and first.nbytes <= _SMALL_PIECE * size
        if cuts.are_alike and (is_small or is_phantom(first)):
            return _join_then_cut(column, cuts)
        return _cut_then_join(column, cuts, computation)


def _cut_then_join(column: Sequence[Leaf], cuts: Cuts, computation: Computation) -> list[Leaf]:
    split, concat, counts, _ = cuts
    offers, before = computation.offers, (slice(None),) * split
    pieces: list[list[Leaf]] = [[] for _ in offers]
    for leaf, row in zip(column, counts, strict=True):
        start = 0
        for to, count in row.items():
            if not offers[to].is_remote:
                pieces[to].append(leaf[(*before, slice(start, start + count))])
            start += count
    empty = list(column[0].shape)
    empty[concat], empty[split] = sum(leaf.shape[concat] for leaf in column), 0
    return [
        arrays.join(parts, concat, computation.jobs)
        if parts
        else arrays.zeros_like(column[0], empty)
        for parts in pieces
    ]


def _join_then_cut(column: Sequence[Leaf], cuts: Cuts) -> list[Leaf]:
    """The same where all members cut alike, with one cut for each and not one for each pair."""
    split, concat, counts, _ = cuts
    whole, size = arrays.join(column, concat), len(column)
    front, back = whole.shape[:split], whole.shape[split + 1 :]
    if split != concat:
        return list(map(arrays.snapshot, arrays.cut(whole, split, as_lengths(counts[0], size))))
    by_sender = whole.reshape(*front, size, column[0].shape[split], *back)
    return [
        arrays.snapshot(part).reshape(*front, size * part.shape[split + 1], *back)
        for part in arrays.cut(by_sender, split + 1, as_lengths(counts[0], size))
    ]


def checked_counts(
    counts: Any, group: Group, axis: int, leaves: Sequence[Leaf], structure: trees.Structure
) -> Counts:
    """One member's `counts` for `all_to_all`, which must cut each of its leaves exactly."""
    if isinstance(counts, np.ndarray):
        counts = counts.tolist()
    if not isinstance(counts, list | tuple | range) or len(counts) != group.size:
        raise InvalidArgumentError(
            f"counts must list {group.size} lengths, one for each device in the group, "
            f"not {checks.shown(counts)}"
        )
    lengths = list(counts)
    if set(map(type, lengths)) != {int} or min(lengths) < 0:
        lengths = [checks.integer(count, "each of counts", least=0) for count in counts]
    total = sum(lengths)
    for index, leaf in enumerate(leaves):
        try:
            length = agreement.shape(leaf)[agreement.axis_of(leaf, axis, "split_axis")]
            if length != total:
                raise UnfitLeafError(
                    f"has length {length} along split_axis={axis}, but "
                    f"counts={checks.shown(lengths)} adds up to {total}. Make them equal."
                )
        except UnfitLeafError as unfit:
            raise InvalidArgumentError(f"{trees.path('x', structure, index)} {unfit}") from None
    return as_counts(lengths)
