"""Memory for large results, which is used again once nothing refers to them.

The C library returns such blocks to the system at once. Having the system clear new pages then
costs more than the copy that fills them.
"""

import weakref

import numpy as np

from parallel_device.rules.leaves import Array

_LEAST_BYTES = 1 << 20
MOST_SPARE_BYTES = 520 << 20


class _Spare(dict[int, list[Array]]):
    """Blocks by size. Each use is atomic, since a block comes back on whichever thread drops it."""


_spare = _Spare()


def take(nbytes: int) -> Array:
    """So many bytes, with any values. They are the caller's until the last view of them is gone."""
    if nbytes < _LEAST_BYTES:
        return np.empty(nbytes, np.uint8)
    spare = _spare
    try:
        block = spare[nbytes].pop()
    except LookupError:
        spare.clear()  # first, so that keeping them has not raised the peak
        block = np.empty(nbytes, np.uint8)
    # Every view of a lease keeps the lease alive, because that is not itself a view.
    lease = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lease, _give_back, weakref.ref(spare), block).atexit = False
    return lease


def release() -> None:
    """Free the spare blocks, and later those that are still in use."""
    global _spare
    _spare = _Spare()


def _give_back(home: "weakref.ref[_Spare]", block: Array) -> None:
    if (spare := home()) is not None:
        kept = sum(size * len(blocks) for size, blocks in spare.copy().items())
        if kept + block.size <= MOST_SPARE_BYTES:
            spare.setdefault(block.size, []).append(block)
