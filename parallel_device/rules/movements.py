"""Collectives that move values without changing them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import agreement, arrays, trees
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.arrays import Jobs
from parallel_device.rules.leaves import Array, Leaf, UnfitLeafError
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Computation, Rule

_Cuts: TypeAlias = tuple[int, int, list[list[int]]]
"""The axis to split, the axis to join, and the lengths into which each member cuts."""


def joinable(column: Sequence[Leaf], axis: int) -> tuple[Sequence[Array], int]:
    """Check that a column can be concatenated. Return the parts, scalars as rows, and the axis."""
    parts = agreement.as_arrays(column)
    if axis in (0, -1) and all(part.ndim == 0 for part in parts):
        return [part[None] for part in parts], 0
    return parts, agreement.same_shape_but_along(parts, axis)


@dataclass(slots=True)
class Broadcast(Rule):
    """`[xs[root]] * n`."""

    name = "broadcast"
    root: int

    def giver(self) -> int:
        return self.root

    def compute(
        self, column: Sequence[Leaf], plan: Any, computation: Computation
    ) -> Sequence[Leaf]:
        return [arrays.snapshot(column[0], computation.jobs)] * computation.size


@dataclass(slots=True)
class Scatter(Broadcast):
    """`np.array_split(xs[root], n, axis)`."""

    name = "scatter"
    axis: int

    def check(self, column: Sequence[Leaf], computation: Computation) -> int:
        return agreement.axis_of(column[0], self.axis)

    def compute(
        self, column: Sequence[Leaf], axis: int, computation: Computation
    ) -> Sequence[Leaf]:
        return arrays.shards(arrays.snapshot(column[0], computation.jobs), axis, computation.size)


@dataclass(slots=True)
class AllGather(Rule):
    """`[np.concatenate(xs, axis)] * n`."""

    name = "all_gather"
    axis: int

    def check(
        self, column: Sequence[Leaf], computation: Computation
    ) -> tuple[Sequence[Array], int]:
        return joinable(column, self.axis)

    def compute(
        self, column: Sequence[Leaf], plan: tuple[Sequence[Array], int], computation: Computation
    ) -> Sequence[Leaf]:
        parts, axis = plan
        return [arrays.join(parts, axis, computation.jobs)] * computation.size


@dataclass(slots=True)
class Gather(AllGather):
    """`np.concatenate(xs, axis)` on the root."""

    name = "gather"
    root: int

    def receiver(self) -> int:
        return self.root


@dataclass(slots=True)
class AllToAll(Rule):
    """`[np.concatenate([pieces(x)[i] for x in xs], concat_axis) for i in range(n)]`."""

    name = "all_to_all"
    split_axis: int
    concat_axis: int

    def check(self, column: Sequence[Leaf], computation: Computation) -> _Cuts:
        concat = agreement.same_shape_but_along(column, self.concat_axis, "concat_axis")
        split = agreement.axis_of(column[0], self.split_axis, "split_axis")
        counts = [
            offer.own or arrays.even_counts(leaf.shape[split], computation.size)
            for offer, leaf in zip(computation.offers, column, strict=True)
        ]
        if split != concat and any(row != counts[0] for row in counts):
            raise DisagreementError(
                "counts",
                [f"counts={checks.shown(row)}" for row in counts],
                "Where split_axis and concat_axis differ, every device must cut the same lengths.",
            )
        return split, concat, counts

    def compute(
        self, column: Sequence[Leaf], plan: _Cuts, computation: Computation
    ) -> Sequence[Leaf]:
        split, concat, counts = plan
        before = (slice(None),) * split
        ends = (list(itertools.accumulate(row, initial=0)) for row in counts)
        sent = list(zip(column, ends, strict=True))
        results: list[Leaf] = [None] * computation.size
        for i, offer in enumerate(computation.offers):
            if not offer.is_remote:
                pieces = [leaf[(*before, slice(end[i], end[i + 1]))] for leaf, end in sent]
                results[i] = arrays.join(pieces, concat, computation.jobs)
        return results


@dataclass(slots=True)
class Permute(Rule):
    """`ys[destination] = xs[source]` for each pair, and zeros elsewhere."""

    name = "permute"
    pairs: tuple[tuple[int, int], ...]

    def check(self, column: Sequence[Leaf], computation: Computation) -> None:
        _same_ndim(column)

    def compute(
        self, column: Sequence[Leaf], plan: None, computation: Computation
    ) -> Sequence[Leaf]:
        sources = {destination: source for source, destination in self.pairs}
        return _take_from(
            [sources.get(i) for i in range(computation.size)], column, computation.jobs
        )


@dataclass(slots=True)
class Shift(Rule):
    """`[xs[(i - offset) % n] for i in range(n)]`."""

    name = "shift"
    offset: int

    def check(self, column: Sequence[Leaf], computation: Computation) -> None:
        _same_ndim(column)

    def compute(
        self, column: Sequence[Leaf], plan: None, computation: Computation
    ) -> Sequence[Leaf]:
        sources = [(i - self.offset) % computation.size for i in range(computation.size)]
        return _take_from(sources, column, computation.jobs)


def _same_ndim(column: Sequence[Leaf]) -> None:
    remedy = "Lengths may differ, but every device must pass the same number of axes."
    agreement.same_shape(column, remedy, but=range(len(agreement.shape(column[0]))))


def _take_from(sources: Sequence[int | None], column: Sequence[Leaf], jobs: Jobs) -> list[Leaf]:
    return [
        arrays.zeros_like(own) if source is None else arrays.snapshot(column[source], jobs)
        for own, source in zip(column, sources, strict=True)
    ]


def checked_pairs(pairs: Any, group: Group) -> tuple[tuple[int, int], ...]:
    """`permute`'s pairs in a form that compares equal whatever their order."""
    try:
        # More pairs than members must repeat one, so there is no need to read on.
        listed = [(source, to) for source, to in itertools.islice(pairs, group.size + 1)]
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"pairs must be a list of (source, destination) pairs, not {checks.shown(pairs)}"
        ) from None
    name = "in pairs, {}".format
    checked = sorted(
        (group.position(source, name("source")), group.position(to, name("destination")))
        for source, to in listed
    )
    for side, ends in zip(("source", "destination"), zip(*checked, strict=True), strict=False):
        if len(set(ends)) < len(ends):
            repeated = next(end for end in ends if ends.count(end) > 1)
            raise InvalidArgumentError(
                f"pairs={checks.shown(listed)} has the {side} {repeated} twice. "
                "Each device may send once and receive once."
            )
    return tuple(checked)


def checked_counts(
    counts: Any, group: Group, axis: int, leaves: Sequence[Leaf], structure: trees.Structure
) -> list[int]:
    """One member's `counts` for `all_to_all`, which must cut each of its leaves exactly."""
    if isinstance(counts, np.ndarray):
        counts = counts.tolist()
    if not isinstance(counts, list | tuple | range) or len(counts) != group.size:
        raise InvalidArgumentError(
            f"counts must list {group.size} lengths, one for each device in the group, "
            f"not {checks.shown(counts)}"
        )
    lengths = [checks.integer(count, "each of counts", least=0) for count in counts]
    for index, leaf in enumerate(leaves):
        try:
            length = agreement.shape(leaf)[agreement.axis_of(leaf, axis, "split_axis")]
            if length != sum(lengths):
                raise UnfitLeafError(
                    f"has length {length} along split_axis={axis}, but "
                    f"counts={checks.shown(lengths)} adds up to {sum(lengths)}. Make them equal."
                )
        except UnfitLeafError as unfit:
            raise InvalidArgumentError(f"{trees.path('x', structure, index)} {unfit}") from None
    return lengths
