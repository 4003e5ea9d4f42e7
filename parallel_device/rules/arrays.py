"""The few ways in which rules cut, copy and join arrays.

New arrays are read-only and belong to the library. Large ones are returned unfilled, and the
work of filling them is added to `jobs`, which may run in any order and on any threads.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from parallel_device.rules import memory
from parallel_device.rules.leaves import SCALARS, Array, Leaf

Jobs: TypeAlias = list[Callable[[], object]]

LARGE_BYTES = 128 << 10
"""A leaf up to this size is dealt with at once, and a larger one by jobs."""
SOLO_BYTES = 4 << 20
"""Up to this much reading and writing, waking a second thread costs more than it saves."""
SLICE_BYTES = 2 << 20
"""The most that one job takes on."""
ALIGNED_BYTES = 128 << 10
"""From this size on, results start on a cache line. Vector stores are then a third faster."""
_LINE_BYTES = 64
_nbytes = attrgetter("nbytes")


def even_counts(length: int, parts: int) -> list[int]:
    """The lengths into which `np.array_split` cuts."""
    small, extra = divmod(length, parts)
    return [small + 1] * extra + [small] * (parts - extra)


def shard_bounds(length: int, parts: int, index: int) -> tuple[int, int]:
    """Where one of those pieces starts and stops."""
    small, extra = divmod(length, parts)
    start = index * small + min(index, extra)
    return start, start + small + (index < extra)


def take(array: Array, axis: int, start: int, stop: int) -> Array:
    """A view of `array` from `start` to `stop` along `axis`."""
    return array[(slice(None),) * axis + (slice(start, stop),)]


def cut(array: Array, axis: int, counts: Sequence[int]) -> list[Array]:
    """Views of consecutive pieces of `array` with the given lengths along `axis`."""
    before = (slice(None),) * axis
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [array[(*before, slice(start, stop))] for start, stop in bounds]


def shards(array: Array, axis: int, parts: int) -> list[Array]:
    """Views of `array` as `np.array_split` cuts it."""
    return cut(array, axis, even_counts(array.shape[axis], parts))


def is_solo(array: Array, count: int) -> bool:
    """Whether work on `count` arrays like this one is best left to one thread."""
    return array.nbytes * count <= SOLO_BYTES


def slices(arrays: Sequence[Array]) -> Iterable[Sequence[Array]]:
    """Cut arrays of one shape alike, into pieces of a job's size. The first will be written."""
    first = arrays[0]
    if is_solo(first, len(arrays)):
        return [arrays]
    parts = max(2, -(-first.nbytes // SLICE_BYTES))
    if not all(array.flags.c_contiguous for array in arrays):
        long_enough = (axis for axis, length in enumerate(first.shape) if length >= parts)
        axis = next(long_enough, int(np.argmax(first.shape)))
        return zip(*(shards(array, axis, parts) for array in arrays), strict=True)
    # Whole cache lines from the first boundary on, and last of all the few elements before it.
    head = _to_next_line(first) // first.itemsize
    size = -(-first.size // (parts * _LINE_BYTES)) * _LINE_BYTES
    pieces = [slice(start, start + size) for start in range(head, first.size, size)]
    flat = [array.ravel() for array in arrays]
    return [[array[piece] for array in flat] for piece in pieces + [slice(head)] * bool(head)]


def freeze(array: Array) -> Array:
    """Make a new array read-only."""
    if isinstance(array, np.ndarray):
        array.setflags(write=False)
    return array


def allocate(shape: Sequence[int], dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """A new read-only array, and the writable window through which it is filled."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < ALIGNED_BYTES or dtype.hasobject:
        array = np.empty(shape, dtype)
        window = array.view()
        return freeze(array), window
    block = memory.take(nbytes + _LINE_BYTES)
    window = np.ndarray(shape, dtype, block, _to_next_line(block))
    freeze(block)
    return freeze(window.view()), window


def _to_next_line(array: Array) -> int:
    return -array.ctypes.data % _LINE_BYTES


def fill(target: Array, source: Array, jobs: Jobs) -> None:
    """Have jobs copy `source` into `target`."""
    for to, piece in slices([target, source]):
        jobs.append(partial(np.copyto, to, piece))


def snapshot(leaf: Leaf, jobs: Jobs | None = None) -> Leaf:
    """A copy that later writes to `leaf` cannot reach. Without `jobs`, it is made at once."""
    if not isinstance(leaf, np.ndarray):
        return leaf.copy() if isinstance(leaf, np.generic) else leaf  # a record scalar is a view
    if jobs is None or leaf.nbytes <= LARGE_BYTES:
        return freeze(leaf.copy())
    array, window = allocate(leaf.shape, leaf.dtype)
    fill(window, leaf, jobs)
    return array


def zeros_like(leaf: Leaf, shape: Sequence[int] | None = None) -> Leaf:
    """Zeros of the leaf's kind, and of its shape unless another is given."""
    if type(leaf) in SCALARS:
        return type(leaf)()
    zeros = np.zeros if isinstance(leaf, np.ndarray | np.generic) else leaf._zeros
    return freeze(zeros(leaf.shape if shape is None else shape, leaf.dtype))


def join(parts: Sequence[Leaf], axis: int, jobs: Jobs | None = None) -> Leaf:
    """`np.concatenate`, in C order whatever the layout of the parts. Without `jobs`, at once."""
    first = parts[0]
    if not isinstance(first, np.ndarray):
        return first._joined(parts, axis, _joined_shape(parts, axis))
    if jobs is None or sum(map(_nbytes, parts)) <= LARGE_BYTES:
        return freeze(np.ascontiguousarray(np.concatenate(parts, axis, dtype=first.dtype)))
    array, window = allocate(_joined_shape(parts, axis), first.dtype)
    if array.nbytes <= SLICE_BYTES:
        jobs.append(partial(np.concatenate, parts, axis, window))
    else:
        counts = [part.shape[axis] for part in parts]
        for target, part in zip(cut(window, axis, counts), parts, strict=True):
            fill(target, part, jobs)
    return array


def _joined_shape(parts: Sequence[Leaf], axis: int) -> list[int]:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return shape
