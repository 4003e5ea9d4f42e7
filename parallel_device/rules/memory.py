"""Memory for large results, which is used again once nothing refers to them.

The C library returns such blocks to the system at once. Having the system clear new pages then
costs more than the copy that fills them.
"""

import weakref

import numpy as np

from parallel_device.rules.leaves import Array

_LEAST_BYTES = 4 << 20  # for less, malloc does better: it gives a thread what is in its own cache
MOST_KEPT_BYTES = 520 << 20


class Lease:
    """The `base` of a result's memory, which so lives as long as any view of that result."""

    def __init__(self, block: Array) -> None:
        self._block = block
        self.__array_interface__ = block.__array_interface__


# The latest blocks, oldest first. Each use is atomic, and whoever pops a block has it. No callback
# tells of a lease's end, since Python would swallow a Ctrl-C that landed in one.
_blocks: dict[weakref.ref[Lease], Array] = {}


def take(nbytes: int) -> Array:
    """So many bytes, with any values. They are the caller's until the last view of them is gone."""
    if nbytes < _LEAST_BYTES:
        return np.empty(nbytes, np.uint8)
    block = _take_spare(nbytes)
    if block is None:
        _keep_only_in_use(MOST_KEPT_BYTES - nbytes)  # first, so that spares do not raise the peak
        block = np.empty(nbytes, np.uint8)
    lease = Lease(block)
    if nbytes <= MOST_KEPT_BYTES:
        _blocks[weakref.ref(lease)] = block
    return np.asarray(lease)


def release() -> None:
    """Free the spare blocks, and later those that are still in use."""
    _blocks.clear()


def _take_spare(nbytes: int) -> Array | None:
    for lease, block in reversed(_blocks.copy().items()):
        if lease() is None and block.size == nbytes and _blocks.pop(lease, None) is block:
            return block
    return None


def _keep_only_in_use(room: int) -> None:
    for lease, block in reversed(_blocks.copy().items()):
        if lease() is not None and block.size <= room:
            room -= block.size
        else:
            _blocks.pop(lease, None)
