"""Laying a tree's small arrays end to end, so that one NumPy call can reduce many of them."""

import functools
import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import optree
from numpy import ndarray  # quicker than `np.ndarray`, on the way of every leaf

from parallel_device.rules.arrays import LARGE_BYTES
from parallel_device.rules.foreign import is_small_float
from parallel_device.rules.leaves import Array, Leaf

FEWEST = 4
"""Arrays that make a bundle worth its copy."""
SMALL_BYTES = 4 << 10
"""A larger array takes longer to copy than a call of its own does."""

Forms: TypeAlias = tuple[Any, ...]
"""For each leaf, an array's dtype, shape and code, or any other leaf's type.

The code tells C's long from long long, whose dtypes are equal.
"""


def forms_of(leaves: Sequence[Leaf]) -> Forms:
    """All that decides how leaves are bundled."""
    return tuple(
        [(x.dtype, x.shape, x.dtype.num) if type(x) is ndarray else type(x) for x in leaves]
    )


class Layout:
    """Which leaves go in which bundle, for all trees of the same forms. Immutable."""

    def __init__(self, forms: Forms) -> None:
        runs = [run for run in _runs(forms) if len(run) >= FEWEST]
        bundled = [index for run in runs for index in run]
        self.bundles = [_Bundle(run, forms) for run in runs]
        self._others = sorted(set(range(len(forms))).difference(bundled))
        self._order = np.argsort(bundled + self._others).tolist()
        count = len(runs) + len(self._others)
        self.structure = optree.treespec_list([optree.treespec_leaf()] * count)

    def pack(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        """The bundles, and then the other leaves."""
        return [each.pack(leaves) for each in self.bundles] + [leaves[i] for i in self._others]

    def unpack(self, packed: Sequence[Leaf]) -> list[Leaf]:
        """The inverse of `pack`, by views. The dtypes may have changed meanwhile."""
        leaves: list[Leaf] = []
        for index, bundle in enumerate(self.bundles):
            leaves += bundle.unpack(packed[index])
        leaves += packed[len(self.bundles) :]
        return [leaves[place] for place in self._order]


layout_for = functools.lru_cache(maxsize=32)(Layout)


class _Bundle:
    """Leaves of one dtype as one flat array, which is also a record with a field for each."""

    def __init__(self, indices: list[int], forms: Forms) -> None:
        self._dtype = forms[indices[0]][0]
        self._shapes = {str(index): forms[index][1] for index in indices}
        self._pick, self._fields = itemgetter(*indices), itemgetter(*self._shapes)
        self._records: dict[np.dtype[Any], np.dtype[Any]] = {}  # threads add equal values

    def pack(self, leaves: Sequence[Leaf]) -> Array:
        parts = self._pick(leaves)
        try:  # it takes a third of the time of `np.concatenate`, and never hands over the GIL
            joined = b"".join(parts)
        except TypeError:  # one of them is not in C order
            joined = b"".join(part.tobytes() for part in parts)
        return np.frombuffer(joined, self._dtype)

    def unpack(self, flat: Array) -> Sequence[Array]:
        if flat.dtype not in self._records:
            fields = [(name, flat.dtype, shape) for name, shape in self._shapes.items()]
            self._records[flat.dtype] = np.dtype(fields)
        views: Sequence[Array] = self._fields(flat.view(self._records[flat.dtype]).reshape(()))
        return views


def _runs(forms: Forms) -> list[list[int]]:
    """The indices of small real arrays, by dtype, in runs that are not large in all."""
    runs: dict[object, list[list[int]]] = {}
    room: dict[object, int] = {}
    for index, form in enumerate(forms):
        if type(form) is tuple:
            dtype, shape, code = form
            key, nbytes = (dtype, code), dtype.itemsize * math.prod(shape)
            if dtype.kind in "biuf" and not is_small_float(dtype) and 0 < nbytes <= SMALL_BYTES:
                if nbytes > room.get(key, 0):
                    runs.setdefault(key, []).append([])
                    room[key] = LARGE_BYTES
                runs[key][-1].append(index)
                room[key] -= nbytes
    return [run for of_one_dtype in runs.values() for run in of_one_dtype]
