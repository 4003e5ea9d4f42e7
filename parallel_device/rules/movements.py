"""Collectives that move values without changing them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import agreement, arrays
from parallel_device.rules.arrays import Jobs
from parallel_device.rules.leaves import Array, Leaf
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Computation, Rule


def joinable(column: Sequence[Leaf], axis: int) -> tuple[Sequence[Array], int]:
    """Check that a column can be concatenated. Return the parts, scalars as rows, and the axis."""
    parts = agreement.as_arrays(column)
    if axis in (0, -1) and all(part.ndim == 0 for part in parts):
        return [part[None] for part in parts], 0
    return parts, agreement.same_shape_but_along(parts, axis)


@dataclass(frozen=True, slots=True)
class Broadcast(Rule):
    """`[xs[root]] * n`."""

    name = "broadcast"
    has_root = takes_objects = True
    root: int

    def giver(self) -> int:
        return self.root

    def prepare(self, computation: Computation) -> None:
        for offer in computation.offers:
            offer.reply = computation.offers[self.root].own

    def compute(
        self, column: Sequence[Leaf], plan: Any, computation: Computation
    ) -> Sequence[Leaf]:
        return [arrays.snapshot(column[0], computation.jobs)] * computation.size


@dataclass(frozen=True, slots=True)
class Scatter(Broadcast):
    """`np.array_split(xs[root], n, axis)`."""

    name = "scatter"
    takes_objects = False
    axis: int

    def check(self, column: Sequence[Leaf], computation: Computation) -> int:
        return agreement.axis_of(column[0], self.axis)

    def compute(
        self, column: Sequence[Leaf], axis: int, computation: Computation
    ) -> Sequence[Leaf]:
        return arrays.shards(arrays.snapshot(column[0], computation.jobs), axis, computation.size)


@dataclass(frozen=True, slots=True)
class AllGather(Rule):
    """`[np.concatenate(xs, axis)] * n`."""

    name = "all_gather"
    axis: int

    def check(self, column: Sequence[Leaf], computation: Computation) -> int | None:
        """The axis, or `None` for scalars."""
        axis = joinable(column, self.axis)[1]
        return axis if agreement.shape(column[0]) else None

    def compute(
        self, column: Sequence[Leaf], axis: int | None, computation: Computation
    ) -> Sequence[Leaf]:
        if axis is None:
            column, axis = joinable(column, 0)
        return [arrays.join(column, axis, computation.jobs)] * computation.size


@dataclass(frozen=True, slots=True)
class AllGatherObject(Rule):
    """`[xs] * n`, where each `x` is pickled whole."""

    name = "all_gather_object"

    def compute(
        self, column: Sequence[Leaf], plan: None, computation: Computation
    ) -> Sequence[Leaf]:
        return [column] * computation.size


@dataclass(frozen=True, slots=True)
class Gather(AllGather):
    """`np.concatenate(xs, axis)` on the root."""

    name = "gather"
    has_root = True
    root: int

    def receiver(self) -> int:
        return self.root


@dataclass(frozen=True, slots=True)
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


@dataclass(frozen=True, slots=True)
class Shift(Rule):
    """`[xs[(i - offset) % n] for i in range(n)]`."""

    name = "shift"
    takes_objects = True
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
