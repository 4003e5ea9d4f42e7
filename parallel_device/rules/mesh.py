"""Meshes of ranks, and the groups that `over=` picks from them."""

import hashlib
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError

Over: TypeAlias = str | tuple[str, ...] | list[str] | list[int] | tuple[int, ...] | range | None
"""A mesh axis, several axes, a list of ranks, or `None` for all devices."""


class Group:
    """The ordered ranks that take part in a collective. Immutable.

    Calls match only within one `context`, so that equal groups can be kept apart. In a simulation,
    one rank may stand at many positions. So `running` has each once, and `slots` its place there.
    """

    def __init__(self, ranks: list[int], context: int = 0) -> None:
        self.context = context
        self.ranks = tuple(ranks)
        self.size = len(ranks)
        self.positions = {rank: position for position, rank in enumerate(ranks)}
        self.running, self.slots = self.ranks, self.positions
        # Equal for equal groups of one context however spelled, and hashed once however large.
        self.key = ",".join(map(str, ranks)) + (f" in {context}" if context else "")

    @cached_property
    def fingerprint(self) -> int:
        """A number that stands for the group in every process."""
        return int.from_bytes(hashlib.blake2b(self.key.encode(), digest_size=8).digest())

    def position(self, value: Any, name: str) -> int:
        """Check that `value` counts a member of this group, as a root or a destination does."""
        position = value if type(value) is int else checks.integer(value, name)
        if not 0 <= position < self.size:
            raise InvalidArgumentError(
                f"{name}={position} is not in a group of {self.size}. "
                f"It counts within the group, from 0 to {self.size - 1}."
            )
        return position

    def peer(self, position: int, name: str) -> int:
        """The rank at the other end of a message, whose position is the argument `name`."""
        return self.ranks[position]


class Mesh:
    """Ranks laid out row-major over named axes."""

    def __init__(self, axes: Mapping[str, int]) -> None:
        self.axes = dict(axes)
        self.shape = tuple(axes.values())  # of the ranks that run
        self.size = math.prod(self.shape)
        self.everyone = Group(list(range(self.size)))
        # Unguarded: threads that race to fill an entry compute equal values.
        self._groups: dict[tuple[str, ...], list[Group]] = {}

    def group(self, rank: int, over: Over | Group, name: str = "over") -> Group:
        """The group that `over`, the argument `name`, means on the device `rank`."""
        if over is None:
            return self.everyone
        if type(over) is str and (known := self._groups.get((over,))):
            return known[rank]
        if isinstance(over, Group):  # only the library has one, to give it a context
            return over
        axes = self._axes(over)
        if axes is not None:
            return self._groups_along(axes, name)[rank]
        group = self._listed(over, name)
        if rank not in group.positions:
            raise InvalidArgumentError(
                f"{name}={checks.shown(over)} leaves out the calling device, rank {rank}. "
                "Only the members of a group may make its calls."
            )
        return group

    def partition(self, over: Over) -> list[Group]:
        """Every device's group, by rank, for host calls, in which all devices take part."""
        if over is None:
            return [self.everyone] * self.size
        axes = self._axes(over)
        if axes is not None:
            return self._groups_along(axes, "over")
        group = self._listed(over, "over")
        if group.size != self.everyone.size:
            raise InvalidArgumentError(
                f"over={checks.shown(over)} names {group.size} of {self.everyone.size} devices, "
                "but a tensor has a component on each. List them all, or name a mesh axis."
            )
        return [group] * self.size

    def is_covered_by(self, over: Over) -> bool:
        """Whether `over` leaves out no axis. Sizes play no part, so programs stay portable."""
        axes = None if over is None else self._axes(over)
        return axes is None or len(axes) == len(self.axes)

    def _axes(self, over: Any) -> tuple[str, ...] | None:
        """The axes that `over` names, or `None` if it lists ranks."""
        if isinstance(over, str):
            return (over,)
        if isinstance(over, tuple | list) and over and all(isinstance(x, str) for x in over):
            return tuple(over)
        return None

    def _groups_along(self, axes: tuple[str, ...], name: str) -> list[Group]:
        if axes not in self._groups:
            if not set(axes) <= set(self.axes) or len(set(axes)) < len(axes):
                raise InvalidArgumentError(
                    f"{name}={checks.shown(axes[0] if len(axes) == 1 else axes)} does not fit the "
                    f"mesh {self.axes}. Name each of its axes at most once, or list ranks."
                )
            chosen = [list(self.axes).index(axis) for axis in axes]
            ranks = np.arange(self.size).reshape(self.shape)
            rows = np.moveaxis(ranks, chosen, range(-len(axes), 0))
            width = math.prod(self.shape[index] for index in chosen)
            groups = [self._row(row, axes) for row in rows.reshape(-1, width).tolist()]
            by_rank = {rank: group for group in groups for rank in group.slots}
            self._groups[axes] = [by_rank[rank] for rank in range(self.size)]
        return self._groups[axes]

    def _row(self, ranks: list[int], axes: tuple[str, ...]) -> Group:
        """The group of these ranks, which lie along these axes."""
        return Group(ranks)

    def _listed(self, over: Any, name: str) -> Group:
        return Group(self._checked_ranks(over, name))

    def _checked_ranks(self, over: Any, name: str) -> list[int]:
        size = self.everyone.size
        if isinstance(over, np.ndarray):
            over = over.tolist()
        if not isinstance(over, list | tuple | range) or not over:
            raise InvalidArgumentError(
                f"{name} must be a mesh axis, a tuple of axes or a list of ranks, "
                f"not {checks.shown(over)}"
            )
        ranks = [checks.integer(rank, f"each rank in {name}") for rank in over[: size + 1]]
        if len(set(ranks)) < len(ranks) or min(ranks) < 0 or max(ranks) >= size:
            raise InvalidArgumentError(
                f"{name}={checks.shown(over)} must list distinct ranks from 0 to {size - 1}"
            )
        return ranks
