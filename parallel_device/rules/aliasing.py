"""Which arrays lie in the same memory."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from parallel_device.rules.leaves import Array
from parallel_device.rules.memory import Lease

_FEW = 16
"""So many arrays are quicker to try one by one than to tell apart."""
_WHOLE_MEMORY = sys.maxsize
"""A period that no address reaches."""
_COMMON_STRIDES = 4
"""How many strides are tried as periods."""


def owner(array: Array) -> Array | None:
    """The array that allocated this one's memory. `None` for foreign memory, such as a file's."""
    base = array if array.base is None else array.base
    if isinstance(base, np.ndarray) and (base.flags.owndata or isinstance(base.base, Lease)):
        return base
    return None


def may_alias(one: Array, other: Array) -> bool:
    """As `np.may_share_memory`, which misses two maps of one file."""
    return (owner(one) is None and owner(other) is None) or np.may_share_memory(one, other)


def unshared(parts: Sequence[Any]) -> list[Any]:
    """`parts`, with a writable copy for each array that is read-only or is among them twice."""
    uses = Counter(part.ctypes.data for part in parts if type(part) is np.ndarray and part.size)
    return [
        part.copy(order="K")
        if type(part) is np.ndarray and (uses[part.ctypes.data] > 1 or not part.flags.writeable)
        else part
        for part in parts
    ]


class AddressBook:
    """Finds those of many arrays that overlap a given one, without trying them all.

    It is a search tree over addresses. The columns of a matrix all reach from its first row to its
    last, so a branch may also go by the remainder of an address in a period, such as a row's bytes.
    """

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self._root: _Branch | None = None
        if len(arrays) > _FEW:
            self._root = _Branch({i: _Extent.of(x) for i, x in enumerate(arrays) if x.size})

    def near(self, array: Array) -> Sequence[int]:
        """The indices, in order, of all that overlap `array`, and of a few that do not."""
        if self._root is None:
            return range(len(self._arrays))
        return sorted(set(self._root.near(_Extent.of(array))))

    def overlapping(self, array: Array) -> list[int]:
        """The indices, in order, of those that have an element in common with `array`."""
        return [i for i in self.near(array) if np.shares_memory(array, self._arrays[i])]

    def first_overlap(self) -> tuple[int, int] | None:
        """The first array that overlaps an earlier one, as the indices of that one and itself."""
        for index, array in enumerate(self._arrays):
            for earlier in self.near(array):
                if earlier < index and np.shares_memory(array, self._arrays[earlier]):
                    return earlier, index
        return None


class _Extent(NamedTuple):
    """Where an array's elements are."""

    start: int
    stop: int
    itemsize: int
    axes: list[tuple[int, int]]  # the stride and the number of steps of each that has any

    @classmethod
    def of(cls, array: Array) -> "_Extent":
        array = np.asarray(array)  # a phantom says here that it has no data
        axes = [(abs(s), n - 1) for s, n in zip(array.strides, array.shape, strict=True) if n > 1]
        return cls(*byte_bounds(array), array.itemsize, axes)

    def within(self, period: int) -> tuple[int, int]:
        """Bounds on the remainders of its addresses."""
        start = self.start % period
        stop = start + self.itemsize
        for stride, steps in self.axes:
            stop += stride % period * steps
        return (start, stop) if stop <= period else (0, period)


class _Branch:
    """Some of the arrays, by index. Those that lie across its cut are on both sides."""

    def __init__(self, extents: dict[int, _Extent]) -> None:
        self._indices = list(extents)
        self._start = min((extent.start for extent in extents.values()), default=0)
        self._stop = max((extent.stop for extent in extents.values()), default=0)
        self._fork = _fork(extents) if len(extents) > _FEW else None

    def near(self, extent: _Extent) -> list[int]:
        if extent.stop <= self._start or extent.start >= self._stop:
            return []
        if self._fork is None:
            return self._indices
        period, cut, below, above = self._fork
        start, stop = extent.within(period)
        found = below.near(extent) if start < cut else []
        return found + above.near(extent) if stop > cut else found


def _fork(extents: dict[int, _Extent]) -> tuple[int, int, _Branch, _Branch] | None:
    """A period, a cut in it, and the two sides. `None` if none spares a quarter of the pairs."""
    strides = Counter(stride for extent in extents.values() for stride, _ in extent.axes if stride)
    for period in (_WHOLE_MEMORY, *dict(strides.most_common(_COMMON_STRIDES))):
        bounds = {index: extent.within(period) for index, extent in extents.items()}
        cut, pairs = _best_cut(list(bounds.values()))
        if pairs <= 0.75 * len(extents) ** 2:
            below = {i: extents[i] for i, (start, _) in bounds.items() if start < cut}
            above = {i: extents[i] for i, (_, stop) in bounds.items() if stop > cut}
            return period, cut, _Branch(below), _Branch(above)
    return None


def _best_cut(bounds: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """The place that leaves the fewest pairs of intervals on one side of it, and their number."""
    starts, stops = np.sort(np.array(bounds), axis=0).T
    below = np.searchsorted(starts, starts)
    above = len(stops) - np.searchsorted(stops, starts, side="right")
    pairs = below**2 + above**2
    return int(starts[pairs.argmin()]), int(pairs.min())
