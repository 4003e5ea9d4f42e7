"""`device.load`: work out which bytes each device needs, and have it read them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from parallel_device.host.checkpoint import folder, outline
from parallel_device.host.checkpoint.manifest import Record
from parallel_device.host.checkpoint.saving import naming, with_values
from parallel_device.host.checkpoint.shards import Reader, Stored, can_exist
from parallel_device.host.core import Core
from parallel_device.host.tensors.layout import (
    Box,
    Grid,
    Layout,
    boxes_that_meet,
    cut,
    join,
    whole,
)
from parallel_device.rules import arrays
from parallel_device.rules.leaves import Array, UnfitLeafError
from parallel_device.rules.mesh import Mesh
from parallel_device.runtime.call import identified_member

# What the devices in this process have read, by load, leaf and first rank, so that replicas share
# memory. Unguarded: one device writes each key, and the others look only in the next step.
_READ: WeakValueDictionary[tuple[bytes, int, int], Array] = WeakValueDictionary()


@dataclass(frozen=True)
class _Source:
    """A component, as a box within an array that stored parts make up."""

    box: Box
    dtype: np.dtype[Any]
    grid: Grid
    parts: Mapping[Box, Stored]
    first: int = 0  # the lowest rank that gets this same component


def load(core: Core, path: Any, layout: Any, like: Any, select: Any, strict: bool) -> Any:
    """The state in the checkpoint at `path`."""
    __tracebackhide__ = True
    place = folder.checked_path(path)
    like = with_values(core, "load", like)
    with folder.reading(place) as manifest:
        old, new = Mesh(manifest.mesh), core.topology.mesh
        leaves: dict[int, Any] = {}
        plan: dict[int, list[_Source]] = {}
        with Reader(place) as reader:
            for index, name, given in outline.layouts(manifest.tree, layout):
                record = manifest.leaves[index]
                if record.kind == "tensor":
                    with naming("load", name):
                        plan[index] = _sources(record, given, old, new)
                else:
                    array = _read(reader, _as_stored(record.components[0]))
                    leaves[index] = array[()] if record.kind == "scalar" else array
        token = os.urandom(16)
        firsts = core.run("load", _read_firsts_here, place, token, plan)
        leaves |= core.run("load", _read_rest_here, place, token, plan, firsts)
    return outline.put_together(manifest.tree, [leaves[i] for i in range(len(leaves))], like)


def _sources(record: Record, given: Layout | None, old: Mesh, new: Mesh) -> list[_Source]:
    """Where each rank's component comes from. The recorded layout joins, and the given one cuts."""
    stored = record.components
    before, after = record.layout or given, given or record.layout
    if before == after and list(old.axes.items()) == list(new.axes.items()):
        return [
            _as_stored(each, first) for each, first in zip(stored, _firsts(stored), strict=True)
        ]
    if before is None or after is None:
        raise UnfitLeafError(
            f"was saved on the mesh {old.axes} without a layout, so it cannot be cut for the mesh "
            f"{new.axes}. Pass layout= with pdev.Replicated() or pdev.Split(axis) for it."
        )
    grid, holders = join(before, old, [each.shape for each in stored], stored)
    shape = tuple(edges[-1] for edges in grid)
    if not can_exist(shape, stored[0].dtype):
        raise UnfitLeafError(f"is not {before}: its components together are too large an array.")
    parts = {box: stored[rank] for box, rank in holders.items()}
    boxes = cut(after, new, shape)
    return [
        _Source(box, stored[0].dtype, grid, parts, first)
        for box, first in zip(boxes, _firsts(boxes), strict=True)
    ]


def _firsts(values: list[Any]) -> list[int]:
    """For each value, where its equal first appears."""
    seen: dict[Any, int] = {}
    return [seen.setdefault(value, index) for index, value in enumerate(values)]


def _as_stored(stored: Stored, first: int = 0) -> _Source:
    box = whole(stored.shape)
    grid = [[0, length] for length in stored.shape]
    return _Source(box, stored.dtype, grid, {box: stored}, first)


def _read(reader: Reader, source: _Source) -> Array:
    needed = {place: source.parts[place] for place in boxes_that_meet(source.grid, source.box)}
    return reader.read(source.box, source.dtype, needed)


# The rest is device code.


def _read_firsts_here(
    place: Path, token: bytes, plan: dict[int, list[_Source]]
) -> dict[int, Array]:
    """Read the components that no lower rank gets too. The others stay empty for now."""
    rank = identified_member("load").rank
    components = {}
    with Reader(place) as reader:
        for index, sources in plan.items():
            source = sources[rank]
            if source.first == rank:
                components[index] = _READ[token, index, rank] = arrays.freeze(_read(reader, source))
            else:
                components[index] = np.ndarray(0, source.dtype)  # keeps "S0" as it is
    return components


def _read_rest_here(
    place: Path, token: bytes, plan: dict[int, list[_Source]], components: dict[int, Array]
) -> dict[int, Array]:
    """Fill in the replicas: from a device in this process if there is one, or else from disk."""
    rank = identified_member("load").rank
    replicas = {}
    with Reader(place) as reader:
        for index, sources in plan.items():
            source = sources[rank]
            if source.first != rank:
                shared = _READ.get((token, index, source.first))
                replicas[index] = _read(reader, source) if shared is None else shared
    return components | replicas
