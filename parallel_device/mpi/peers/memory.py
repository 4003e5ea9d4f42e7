"""Memory for large results, which is used again within a step.

The C library returns such blocks to the system at once. Having the system clear new pages then
costs a third as much again as the transfer that fills them.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device.rules import arrays
from parallel_device.rules.leaves import Array

_LEAST_BYTES = 8 << 20  # glibc keeps a few smaller blocks by itself
_MOST_SPARE = 2  # a reduction needs so many


class Memory:
    """Each use of `_spare` is atomic, since a block comes back on whichever thread drops it."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=_MOST_SPARE)

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> tuple[Array, Array]:
        """As `arrays.allocate`."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _LEAST_BYTES:
            return arrays.allocate(shape, dtype)
        spare = self._spare
        block = _take(spare, nbytes)
        # Every view of a lease keeps the lease alive, because that is not itself a view.
        lease = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lease, _give_back, weakref.ref(spare), block).atexit = False
        window = lease.view(dtype).reshape(shape)
        arrays.freeze(lease)
        return arrays.freeze(window.view()), window

    def release(self) -> None:
        """Free the spare blocks, and later those that are still in use."""
        self._spare = deque(maxlen=_MOST_SPARE)


def _take(spare: deque[Array], nbytes: int) -> Array:
    while spare:
        block = spare.pop()
        if block.size == nbytes:
            return block
        del block  # before the new one is made, so that keeping it has not raised the peak
    return arrays.allocate((nbytes,), np.dtype(np.uint8))[1]


def _give_back(home: "weakref.ref[deque[Array]]", block: Array) -> None:
    if (spare := home()) is not None:
        spare.append(block)
