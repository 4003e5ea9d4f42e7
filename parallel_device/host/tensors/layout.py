"""How a tensor's components make up one whole array, on any mesh."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import optree

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import arrays, trees
from parallel_device.rules.containers import NAMESPACE
from parallel_device.rules.leaves import UnfitLeafError
from parallel_device.rules.mesh import Group, Mesh

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]
"""A part of an array: where it starts and stops along each axis."""
Grid: TypeAlias = Sequence[Sequence[int]]
"""An array cut into boxes: along each axis, where they start, and where the last one stops."""


@dataclass(frozen=True)
class Replicated:
    """The layout of a tensor whose components are all the same array."""


@dataclass(frozen=True, eq=False)
class Split:
    """The layout of a tensor whose components are the shards of one array.

    `Split(0)` is what `device.split(x, 0)` makes. `Split({"dp": 0, "tp": 1})` cuts axis 0 over the
    mesh axis "dp" and axis 1 over "tp", and is replicated along any other mesh axis.
    """

    axis: int | Mapping[str, int] = 0

    def __post_init__(self) -> None:
        axis = self.axis
        if not isinstance(axis, Mapping):
            axis = checks.integer(axis, "the axis of Split")
        elif all(isinstance(name, str) for name in axis):
            axis = {name: checks.integer(n, "each axis of Split") for name, n in axis.items()}
        else:
            raise InvalidArgumentError(
                f'Split takes mesh axes by name, as in {{"dp": 0}}, not {checks.shown(axis)}'
            )
        object.__setattr__(self, "axis", axis)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Split) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"Split({self.axis!r})"

    def _key(self) -> object:
        """Among the mesh axes that cut one axis, the order matters, and a dict would ignore it."""
        return tuple(self.axis.items()) if isinstance(self.axis, Mapping) else self.axis


Layout: TypeAlias = Replicated | Split


def for_leaves(layout: Any, structure: trees.Structure, count: int) -> list[Layout]:
    """The layout of each leaf of the tree `x`, from the argument `layout`, a prefix of it."""
    found: dict[int, Layout] = {}

    def assign(own: Any, indices: Any) -> None:
        below = trees.flatten(indices)[0]
        if below and not isinstance(own, Replicated | Split):
            raise InvalidArgumentError(
                f"layout has {checks.shown(own)}. Give pdev.Replicated(), pdev.Split(axis), or a "
                "tree of them that is shaped like x."
            )
        found.update(dict.fromkeys(below, own))

    numbered = trees.unflatten(structure, range(count))
    try:
        optree.tree_map_(assign, layout, numbered, none_is_leaf=True, namespace=NAMESPACE)
    except InvalidArgumentError:
        raise
    except ValueError:
        x = "one array" if structure is None else trees.describe_tree(structure, [])
        raise InvalidArgumentError(
            f"layout is {checks.shown(layout)}, which does not have the containers and keys of x, "
            f'{x}. Give it those, or give one layout, such as pdev.Split({{"dp": 0}}).'
        ) from None
    return [found[index] for index in range(count)]


def index_of(box: Box) -> tuple[Any, ...]:
    """The index that gives a view of a box."""
    return (*itertools.starmap(slice, box), ...)


def whole(shape: Shape) -> Box:
    """The box that covers an array."""
    return tuple((0, length) for length in shape)


def shape_of(box: Box) -> Shape:
    """The lengths of a box's sides."""
    return tuple(stop - start for start, stop in box)


def cut(layout: Layout, mesh: Mesh, shape: Shape) -> list[Box]:
    """Each device's part of an array, by rank."""
    groups = _groups(layout, mesh, len(shape))
    return [
        tuple(
            arrays.shard_bounds(length, along[rank].size, along[rank].positions[rank])
            for length, along in zip(shape, groups, strict=True)
        )
        for rank in range(mesh.size)
    ]


def join(
    layout: Layout, mesh: Mesh, shapes: Sequence[Shape], contents: Sequence[object]
) -> tuple[Grid, dict[Box, int]]:
    """How the components make up the whole array, and a rank that holds each of its parts.

    `contents` are equal for the components that are equal.
    """
    if len(set(map(len, shapes))) > 1:
        raise UnfitLeafError(f"is not {layout}: its components differ in their number of axes.")
    groups = _groups(layout, mesh, len(shapes[0]))
    edges = [
        list(itertools.accumulate((shapes[rank][axis] for rank in along[0].ranks), initial=0))
        for axis, along in enumerate(groups)
    ]
    holders: dict[Box, int] = {}
    for rank, shape in enumerate(shapes):
        places = (along[rank].positions[rank] for along in groups)
        box = tuple((edge[at], edge[at + 1]) for edge, at in zip(edges, places, strict=True))
        if shape != shape_of(box):
            raise UnfitLeafError(
                f"is not {layout}: its component on rank {rank} has the shape {shape}, where the "
                f"others call for {shape_of(box)}. Give the layout that it has."
            )
        if math.prod(shape) and contents[holders.setdefault(box, rank)] != contents[rank]:
            raise UnfitLeafError(
                f"is not {layout}: its components on ranks {holders[box]} and {rank} differ. "
                "Give the layout that it has, or find where they part with assert_replicated."
            )
    return edges, holders


def boxes_that_meet(grid: Grid, box: Box) -> Iterator[Box]:
    """The boxes of the grid that have an element in common with `box`."""
    sides = []
    for edges, (start, stop) in zip(grid, box, strict=True):
        around = edges[bisect.bisect_right(edges, start) - 1 : bisect.bisect_left(edges, stop) + 1]
        sides.append(
            [(a, b) for a, b in itertools.pairwise(around) if max(a, start) < min(b, stop)]
        )
    return itertools.product(*sides)


def _groups(layout: Layout, mesh: Mesh, ndim: int) -> list[list[Group]]:
    """For each axis of the array, the group among which each rank shares it out."""
    axes = layout.axis if isinstance(layout, Split) else {}
    if not isinstance(axes, Mapping):
        axes = dict.fromkeys(mesh.axes, axes)
    over: list[list[str]] = [[] for _ in range(ndim)]
    for name, axis in axes.items():
        if name not in mesh.axes:
            raise UnfitLeafError(
                f"cannot be {layout} on the mesh {mesh.axes}, which has no axis {name!r}. "
                "Give a layout that names the mesh's own axes."
            )
        if not -ndim <= axis < ndim:
            raise UnfitLeafError(
                f"cannot be {layout}, because it has {ndim} axes. Give it a layout of its own."
            )
        over[axis].append(name)
    alone = [Group([rank]) for rank in range(mesh.size)]
    return [mesh.partition(names) if names else alone for names in over]
