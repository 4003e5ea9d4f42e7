"""Under stress, noticing that a script touches the buffers of an open request.

A write shows in a checksum. A read cannot be seen, so it is made to give nonsense.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from ._buffers import Block
from ._link import calling_place, link

_POISON = 0xFF  # in every byte, that is NaN as a float and -1 as an integer

_being_filled: dict["Loan", None] = {}  # the link lets in one call at a time


class Loan:
    """The buffers of the request that `call` has started."""

    def __init__(self, call: str, sent: Sequence[Block], filled: Sequence[Block]) -> None:
        self._origin = call, calling_place()
        self._blocks = [*sent, *filled]
        poisoned = filled if link.job["poisons"] else ()
        self._before = [(block.data, block.data.copy()) for block in poisoned]
        for block in poisoned:
            block.data.fill(_POISON)
        if poisoned:
            _being_filled[self] = None
        self._checksums = self._add_up()

    def end(self) -> None:
        """The request is over, and is about to fill its buffers."""
        if self._add_up() != self._checksums:
            link.ask("touched", *self._origin, "changed before its request ended")
        _being_filled.pop(self, None)
        for data, before in self._before:  # a short message leaves the rest as it was
            data[:] = before

    def require_apart(self, block: Block) -> None:
        """Refuse another call's use of what this one will fill."""
        if any(np.may_share_memory(block.data, data) for data, _ in self._before):
            link.ask("touched", *self._origin, "given to another call")

    def _add_up(self) -> list[int]:
        return [zlib.crc32(block.data.data) for block in self._blocks]


def require_unlent(sent: Sequence[Block], filled: Sequence[Block]) -> None:
    """Refuse a call whose buffers an open request will fill."""
    for block in [*sent, *filled] if _being_filled else ():
        if len(block.data) and _POISON in (block.data[0], block.data[-1]):  # spares most searches
            for loan in _being_filled:
                loan.require_apart(block)
