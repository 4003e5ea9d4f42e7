"""The inputs of `map`, which are read a chunk at a time."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from device_thread import checks
from parallel_device.host.map import kinds
from parallel_device.host.map.kinds import Kind, Rows
from parallel_device.host.tensors.per_device import PerDevice
from parallel_device.host.tensors.tensor import ParallelTensor, localized
from parallel_device.rules import trees
from parallel_device.rules.foreign import Library, library_of
from parallel_device.rules.leaves import (
    Array,
    UnfitLeafError,
    as_leaf,
    describe,
    is_object,
    read_only,
)
from parallel_device.runtime.failures import outcomes

_NO_ROWS = (
    "which has no rows. A list is a tree of inputs: make it one array with np.asarray, or have "
    "map_tasks call the function on each item. To give every chunk a constant, let the function "
    "capture it."
)
_IF_A_FILE = 'If it names a file, open that, as with np.load(path, mmap_mode="r") or h5py.File.'


class Source(ABC):
    """One input. Its methods raise `UnfitLeafError` about it."""

    library: Library | None = None  # whose arrays the function gets for those that `read` gives
    in_order = False  # whether chunks must be read in order, and by one device at a time
    chunk_bytes = 1 << 20  # larger chunks leave the cache, and smaller ones fight for the GIL

    def __init__(self, value: Any) -> None:
        self.value = value
        self.rows = self._length()

    @abstractmethod
    def row_bytes(self) -> int:
        """About how much memory a row takes."""

    def memory(self) -> list[Array]:
        """The arrays in memory that hold its rows, and that an `out=` could overlap."""
        return []

    def for_chunks_of(self, rows: int) -> "Source":
        """What reads it best in chunks of this size."""
        return self

    def read(self, rows: Rows) -> Any:
        """What the function gets."""
        part = self._cut(rows)
        if (now := self._length()) != self.rows:
            raise UnfitLeafError(
                f"had {self.rows} rows when the call began, and now has {now}. "
                "Change its length only between calls, or pass a copy."
            )
        return part

    @abstractmethod
    def _length(self) -> int: ...

    def _cut(self, rows: Rows) -> Any:
        return self.value[rows.start : rows.stop]


class _InMemory(Source):
    """An array. `value` is a read-only view, whose length nobody can change."""

    def __init__(self, array: Array, library: Library | None = None) -> None:
        super().__init__(read_only(array))
        self.library = library

    def row_bytes(self) -> int:
        return kinds.ARRAYS.row_bytes(self.value)

    def memory(self) -> list[Array]:
        return [self.value]

    def _length(self) -> int:
        return len(self.value)


class _Known(Source):
    """A value of a library that we know. It cannot be made read-only, so chunks are copies."""

    def __init__(self, value: Any, kind: Kind) -> None:
        self._kind = kind
        super().__init__(value)

    def row_bytes(self) -> int:
        return self._kind.row_bytes(self.value)

    def memory(self) -> list[Array]:
        return self._kind.memory(self.value)

    def _length(self) -> int:
        return self._kind.length(self.value)

    def _cut(self, rows: Rows) -> Any:
        return self._kind.cut(self.value, rows).copy()


class _Stored(Source):
    """An array on a disk, which is decompressed a `band` of rows at a time."""

    chunk_bytes = 4 << 20  # each read and write has a price, which devices pay one at a time

    def __init__(self, value: Any, band: int) -> None:
        super().__init__(value)
        self._band = band

    def row_bytes(self) -> int:
        return kinds.ARRAYS.row_bytes(self.value)

    def for_chunks_of(self, rows: int) -> Source:
        return _InBands(self.value, self._band) if rows < min(self._band, self.rows) else self

    def _length(self) -> int:
        return kinds.ARRAYS.length(self.value)


class _InBands(_Stored):
    """Keeps a band for all the chunks in it, each of which would otherwise decompress it again."""

    in_order = True

    def __init__(self, value: Any, band: int) -> None:
        super().__init__(value, band)
        # They belong to the device that reads.
        self._held: Array = np.empty(0)
        self._start = 0  # the row at which `_held` begins

    def _cut(self, rows: Rows) -> Any:
        self._held, self._start = self._held[rows.start - self._start :], rows.start
        if (end := self._start + len(self._held)) < rows.stop:
            fresh = self.value[end : rows.stop + -rows.stop % self._band]
            self._held = kinds.ARRAYS.join([self._held, fresh]) if len(self._held) else fresh
        return self._held[: rows.stop - rows.start].copy()


class _Sliceable(Source):
    """Anything else with a length and slices. It may seek in a file, so threads take turns."""

    in_order = True

    def row_bytes(self) -> int:
        value = self.value
        if isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape"):
            return kinds.ARRAYS.row_bytes(value)
        first = trees.flatten(self.read(Rows(0, min(1, self.rows))))[0]
        return sum(getattr(each, "nbytes", None) or sys.getsizeof(each) for each in first)

    def read(self, rows: Rows) -> Any:
        part, wanted = super().read(rows), rows.stop - rows.start
        # The slice of a table may be its columns.
        columns = part.values() if type(part) is dict else part if type(part) is tuple else [part]
        if _length_of(part) != wanted and (lengths := set(map(_length_of, columns))) != {wanted}:
            got = next(iter(lengths - {wanted}), 0)
            raise UnfitLeafError(
                f"has {self.rows} rows, but its slice [{rows.start}:{rows.stop}] has "
                f"{'no length' if got is None else got}. A slice must have every row that it asks "
                "for. To go through its items instead, use map_tasks."
            )
        return part

    def _length(self) -> int:
        return _length_of(self.value) or 0

    def _cut(self, rows: Rows) -> Any:
        try:
            return super()._cut(rows)
        except Exception as error:
            outcomes.add_note(error, "If it has items but no slices, use map_tasks.")
            raise


def source_of(value: Any) -> Source:
    """How to read one leaf of the arguments."""
    value = localized(value)
    if type(value) is ParallelTensor:
        raise UnfitLeafError(
            "is a ParallelTensor, but the chunks are cut from host arrays. "
            "Pass device.concatenate(...) of it, or use execute."
        )
    if type(value) is PerDevice:
        raise UnfitLeafError("is a PerDevice. Let the function capture it, and use its .value.")
    if (kind := kinds.kind_of(value)) not in (None, kinds.ARRAYS):
        source = _Known(value, kind)
        if kind is kinds.SPARSE and value.format != "csr":
            raise UnfitLeafError(
                f"is a sparse matrix in {value.format.upper()} format, whose rows are slow to cut. "
                "Pass its .tocsr()."
            )
        return source
    if isinstance(value, np.ndarray) and value.ndim:
        return _InMemory(np.asarray(value) if isinstance(value, np.memmap | np.recarray) else value)
    if isinstance(value, str | os.PathLike):
        raise UnfitLeafError(f"is {checks.shown(value)}, {_NO_ROWS} {_IF_A_FILE}")
    if (store := kinds.store_of(value)) is not None:
        return _Stored(value, store.read_band)
    if not is_object(value):
        leaf = as_leaf(value)
        if np.ndim(leaf) == 0:
            raise UnfitLeafError(f"is {describe(leaf)}, {_NO_ROWS}")
        return _InMemory(leaf, library_of(value))
    name = type(value).__name__
    if isinstance(value, Mapping) or hasattr(value, "array_keys"):  # such as a file or a group
        raise UnfitLeafError(f'is a {name}, which has keys and no rows. Pass its x["name"].')
    if not hasattr(value, "__getitem__") or _length_of(value) is None:
        raise UnfitLeafError(f"is a {name}, {_NO_ROWS}")
    return _Sliceable(value)


def _length_of(value: Any) -> int | None:
    try:
        return len(value)
    except TypeError:
        return next(iter(getattr(value, "shape", None) or ()), None)
