"""The arrays in `map`'s `out=`: they must fit, and writing them must spoil nothing unread."""

from typing import Any

import numpy as np

from device_thread.errors import InvalidArgumentError, MismatchError
from parallel_device.host.map import kinds
from parallel_device.host.map.feed import leave_if_stopped
from parallel_device.host.map.inputs import Inputs
from parallel_device.host.map.kinds import Rows
from parallel_device.host.map.output import Output
from parallel_device.host.map.results import Chunk, Parts
from parallel_device.rules import aliasing, trees
from parallel_device.rules.foreign import library_of
from parallel_device.rules.leaves import Array, UnfitLeafError, as_leaf, describe
from parallel_device.runtime.call import current_member
from parallel_device.runtime.failures import outcomes

_SHARED = "shares memory with another output. Give each its own array."
_NO_OUT = "Drop out=, and use the result."


class GivenOutput(Output):
    """An `out=` that has been checked against the inputs in memory, and their number of rows."""

    def __init__(self, inputs: Inputs, out: Any) -> None:
        super().__init__(inputs, False, "ragged=True in place of out=")
        self._out = out
        leaves, self._structure = trees.flatten_arrays(out, "out")
        self._buffers: list[Any] = []
        stores: dict[int, kinds.Store] = {}
        for index, leaf in enumerate(leaves):
            store = kinds.store_of(leaf)
            try:
                self._buffers.append(_buffer(leaf, store, inputs.rows))
            except UnfitLeafError as unfit:
                raise self._refusal(index, str(unfit)) from None
            if store is not None:
                if any(store.identity == other.identity for other in stores.values()):
                    raise self._refusal(index, _SHARED)
                stores[index] = store
        # A store has no address, so an array of no rows keeps its place.
        arrays = [np.empty(0) if i in stores else x for i, x in enumerate(self._buffers)]
        self._arrays = arrays
        self._book = aliasing.AddressBook(arrays)
        if pair := self._book.first_overlap():
            raise self._refusal(pair[1], _SHARED)
        in_memory = [x for source in inputs.sources for x in source.memory()]
        if spoilers := [index for x in in_memory for index in self._over_other_rows(x)]:
            raise self._refusal(
                min(spoilers),
                "overlaps other rows of an input, which chunks may not have read yet. "
                "Write to a separate array, or to the same rows.",
            )
        # Two maps of one file have different addresses, so the book cannot vouch for them.
        self._first_foreign = [i for i, x in enumerate(arrays) if aliasing.owner(x) is None][:1]
        # Asking h5py for these would wait for whichever device is reading or writing.
        self._forms = [(x.dtype.base, x.shape[1:] + x.dtype.shape) for x in self._buffers]
        self.in_order = inputs.halo > 0 or any(store.write_band > 1 for store in stores.values())
        self._backlogs = [
            _Backlog(buffer, 2 * inputs.halo, stores[index].write_band if index in stores else 1)
            for index, buffer in enumerate(self._buffers if self.in_order else ())
        ]

    def accept(self, rows: Rows, window: Rows, packed: Parts) -> Chunk:
        chunk = super().accept(rows, window, packed)
        if chunk.structure != self._structure:
            expected = trees.describe_tree(self._structure, self._buffers)
            raise chunk.other_structure("map", f"out has {expected}")
        for index, leaf in enumerate(chunk.leaves):
            _require_fit(chunk, index, *self._forms[index])
            # It may also be a view of an input that an earlier output is about to overwrite.
            if self.in_order or (index and self._may_alias(leaf, before=index)):
                chunk.leaves[index] = leaf.copy()
        return chunk

    def add(self, chunk: Chunk) -> None:
        start, stop = chunk.rows
        for index, leaf in enumerate(chunk.leaves):
            leave_if_stopped(current_member("map"))
            try:
                if self.in_order:
                    self._backlogs[index].add(leaf, stop)
                else:
                    self._buffers[index][start:stop] = leaf
            except Exception as error:
                where = trees.path("out", self._structure, index)
                outcomes.add_note(error, f"Raised in map, writing {where} up to row {stop}")
                raise

    def result(self) -> Any:
        return self._out

    def _may_alias(self, array: Array, *, before: int) -> bool:
        """Whether writing the buffers ahead of the index `before` might change `array`."""
        suspects = (*self._first_foreign, *self._book.near(array))
        return any(aliasing.may_alias(array, self._arrays[i]) for i in suspects if i < before)

    def _over_other_rows(self, x: Array) -> list[int]:
        # Writing row i over row i of an input is safe, since one chunk has both.
        return [i for i in self._book.overlapping(x) if _crosses_rows(self._arrays[i], x)]

    def _refusal(self, index: int, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"in map, {trees.path('out', self._structure, index)} {reason}")


class _Backlog:
    """Rows that come in order, and are written only once no later chunk can touch them.

    Those chunks read up to `reach` rows back, and the buffer may be an input in ways that nobody
    can detect. A store rewrites a whole `band` to change a part of it, so each is written once.
    The fields belong to the device that is adding.
    """

    def __init__(self, buffer: Any, reach: int, band: int) -> None:
        self._buffer, self._rows = buffer, buffer.shape[0]
        self._reach, self._band = reach, band
        self._written = 0
        self._parts: list[Array] = []

    def add(self, part: Array, stop: int) -> None:
        """Take the rows before `stop`."""
        self._parts.append(part)
        safe = stop if stop == self._rows else (stop - self._reach) // self._band * self._band
        if (count := safe - self._written) > 0:
            block = kinds.ARRAYS.join(self._parts) if len(self._parts) > 1 else part
            self._buffer[self._written : safe] = block[:count]
            self._written, self._parts = safe, [block[count:].copy()] if safe < stop else []


def _buffer(value: Any, store: kinds.Store | None, rows: int) -> Any:
    """What to write to for one leaf of `out`."""
    if store is not None:
        if not store.is_writable:
            raise UnfitLeafError("is open only for reading. Open it with mode 'r+' or 'a'.")
    else:
        if (library := library_of(value)) is not None:
            if not library.is_mutable:
                raise UnfitLeafError(f"is a {library.noun}, which cannot be changed. {_NO_OUT}")
            value = as_leaf(value)
        if type(value) not in (np.ndarray, np.memmap, np.recarray):
            raise UnfitLeafError(
                "must be a writable array of NumPy, torch, h5py or zarr, and not of type "
                f"{type(value).__name__}. {_NO_OUT}"
            )
        if not value.flags.writeable:
            raise UnfitLeafError(
                "must be a writable array. Pass a copy, or open a memory map with mode 'r+'."
            )
    if value.shape[:1] != (rows,):
        raise UnfitLeafError(
            f"is {describe(value)}, but the inputs have {rows} rows. Give it as many."
        )
    return value


def _require_fit(chunk: Chunk, index: int, room: np.dtype[Any], shape: tuple[int, ...]) -> None:
    leaf = chunk.leaves[index]
    if type(leaf) is not np.ndarray and (kind := kinds.kind_of(leaf)):
        raise MismatchError(
            f"in map, {chunk.name(index)} is a {type(leaf).__name__}, but out holds plain arrays. "
            f"Return its .{kind.as_array}, or drop out=."
        )
    dtype = leaf.dtype
    fits = dtype == room or (dtype.kind == room.kind in "US" and dtype.itemsize <= room.itemsize)
    if not fits or leaf.shape[1:] != shape:
        raise MismatchError(
            f"in map, {chunk.name(index)} has rows of {dtype}{list(leaf.shape[1:])}, but out has "
            f"rows of {room}{list(shape)}. Nothing is cast or broadcast to fit: convert "
            "the result with astype, or make out of its dtype and trailing shape."
        )


def _crosses_rows(buffer: Array, x: Array) -> bool:
    return (
        (len(x) > 1 and buffer.strides[0] != x.strides[0])
        or np.shares_memory(buffer[:1], x[1:])
        or np.shares_memory(buffer[1:], x[:1])
    )
