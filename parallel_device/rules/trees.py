"""Trees of arrays and scalars: taking them apart, and naming their parts in messages."""

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import optree

from device_thread.errors import InvalidArgumentError
from parallel_device.rules.leaves import NUMBERS, SCALARS, Leaf, UnfitLeafError, as_leaf, describe

Structure: TypeAlias = optree.PyTreeSpec | None
"""The containers around the leaves; `None` for a bare leaf, which skips all tree handling."""


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, whatever they are, and its structure."""
    if type(tree) is np.ndarray or type(tree) in SCALARS:
        return [tree], None
    leaves, structure = optree.tree_flatten(tree)
    return leaves, None if structure.is_leaf() else structure


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    """The inverse of `flatten`."""
    return leaves[0] if structure is None else structure.unflatten(leaves)


def flatten_data(tree: Any, name: str) -> tuple[list[Leaf], Structure]:
    """As `flatten`, for the argument `name`, whose leaves must be arrays or scalars."""
    leaves, structure = flatten(tree)
    for index, leaf in enumerate(leaves):
        if type(leaf) is not np.ndarray or leaf.dtype.hasobject:
            try:
                leaves[index] = as_leaf(leaf)
            except UnfitLeafError as unfit:
                raise InvalidArgumentError(f"{path(name, structure, index)} {unfit}") from None
    return leaves, structure


def path(name: str, structure: Structure, index: int) -> str:
    """How a user would spell leaf `index` of the tree `name`: `x["bias"]`."""
    return name if structure is None else _spell(name, structure.accessors()[index])


def paths(name: str, structure: Structure) -> list[str]:
    """The `path` of every leaf."""
    return [name] if structure is None else [_spell(name, each) for each in structure.accessors()]


def _spell(name: str, accessor: optree.PyTreeAccessor) -> str:
    steps = (
        f"[{json.dumps(entry.entry, ensure_ascii=False)}]"
        if isinstance(entry, optree.MappingEntry) and isinstance(entry.entry, str)
        else entry.codify()
        for entry in accessor
    )
    return name + "".join(steps)


def describe_tree(structure: Structure, leaves: Sequence[Leaf]) -> str:
    """A tree's containers, with `*` for each leaf, or the type of a bare leaf."""
    if structure is None:
        return describe(leaves[0])
    return str(structure).removeprefix("PyTreeSpec(").removesuffix(")")


def asarray_hint(structure: Structure, leaves: Sequence[Leaf]) -> str:
    """A sentence for users who gave a list of numbers where they meant an array."""
    if structure is not None and leaves and all(type(leaf) in NUMBERS for leaf in leaves):
        return " A list of numbers is a tree of scalars; for an array, use np.asarray."
    return ""
