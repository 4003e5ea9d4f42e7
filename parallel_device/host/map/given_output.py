"""The arrays in `map`'s `out=`: they must fit, and writing them must spoil nothing unread."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from device_thread.errors import InvalidArgumentError
from parallel_device.rules import aliasing, trees
from parallel_device.rules.leaves import Array, UnfitLeafError, as_leaf, describe


class GivenOutput:
    """An `out=` that has been checked against the inputs and their number of rows."""

    def __init__(self, out: Any, rows: int, inputs: Sequence[Array]) -> None:
        self.buffers, self.structure = trees.flatten_arrays(out)
        for index, buffer in enumerate(self.buffers):
            try:
                _require_room(buffer, rows)
            except UnfitLeafError as unfit:
                raise self._refusal(index, str(unfit)) from None
        self._book = aliasing.AddressBook(self.buffers)
        if pair := self._book.first_overlap():
            raise self._refusal(
                pair[1], "shares memory with another output. Give each its own array."
            )
        if spoilers := [index for x in inputs for index in self._over_other_rows(x)]:
            raise self._refusal(
                min(spoilers),
                "overlaps other rows of an input, which chunks may not have read yet. "
                "Write to a separate array, or to the same rows.",
            )
        # Two maps of one file have different addresses, so the book cannot vouch for them.
        foreign = [index for index, x in enumerate(self.buffers) if aliasing.owner(x) is None]
        self._first_foreign = foreign[:1]

    def may_alias(self, array: Array, *, before: int) -> bool:
        """Whether writing the buffers ahead of the index `before` might change `array`."""
        suspects = (*self._first_foreign, *self._book.near(array))
        return any(aliasing.may_alias(array, self.buffers[i]) for i in suspects if i < before)

    def _over_other_rows(self, x: Array) -> list[int]:
        # Writing row i over row i of an input is safe, since one chunk has both.
        return [i for i in self._book.overlapping(x) if _crosses_rows(self.buffers[i], x)]

    def _refusal(self, index: int, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"in map, {trees.path('out', self.structure, index)} {reason}")


def _require_room(buffer: Any, rows: int) -> None:
    if not isinstance(buffer, np.ndarray) or not buffer.flags.writeable:
        raise UnfitLeafError("must be a writable array. Open a memory map with mode 'r+' or 'w+'.")
    as_leaf(buffer)
    if buffer.shape[:1] != (rows,):
        raise UnfitLeafError(f"is {describe(buffer)}, but the inputs have {rows} rows.")


def _crosses_rows(buffer: Array, x: Array) -> bool:
    return (
        (len(x) > 1 and buffer.strides[0] != x.strides[0])
        or np.shares_memory(buffer[:1], x[1:])
        or np.shares_memory(buffer[1:], x[:1])
    )
