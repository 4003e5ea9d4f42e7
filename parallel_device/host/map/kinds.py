"""The kinds of value that have rows: how each is measured, cut and joined.

No library is imported to recognise its values: until somebody has imported it, there are none.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from parallel_device.rules.leaves import UnfitLeafError

Form: TypeAlias = list[tuple[Any, ...]]
"""What parts must have in common to be joined. Each item is a format string and its values."""


class Rows(NamedTuple):
    """The bounds of a chunk."""

    start: int
    stop: int

    def __str__(self) -> str:
        return f"rows {self.start}:{self.stop}"


class Kind(ABC):
    """Values that threads may cut at the same time, and whose parts can be joined again."""

    as_array: ClassVar[str]  # the method that gives a plain array
    to_fit: ClassVar[str] = "return one dtype and trailing shape, converting with astype"

    def length(self, value: Any) -> int:
        """The number of rows. It raises `UnfitLeafError` if it cannot tell which they are."""
        if not (shape := value.shape):
            raise UnfitLeafError(
                f"is a {type(value).__name__} of one value, which has no rows. To give every chunk "
                "a constant, let the function capture it."
            )
        return int(shape[0])

    def cut(self, value: Any, rows: Rows) -> Any:
        """Some of the rows, by position."""
        return value[rows.start : rows.stop]

    def row_bytes(self, value: Any) -> int:
        """About how much memory a row takes."""
        return int(value.dtype.itemsize * math.prod(value.shape[1:]))

    def form(self, value: Any) -> Form:
        """What other parts must share with this one."""
        return [("the type {.__name__}", type(value)), _row(value)]

    @abstractmethod
    def join(self, parts: Sequence[Any]) -> Any:
        """One value of the rows of all parts, which have one form."""


class _Arrays(Kind):
    def form(self, value: Any) -> Form:
        return [_row(value)]

    def join(self, parts: Sequence[Any]) -> Any:
        # Left to itself, NumPy would widen text, but also change the byte order.
        widest = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
        return np.concatenate(parts, dtype=widest)


class _Masked(Kind):
    as_array = "filled(...)"

    def join(self, parts: Sequence[Any]) -> Any:
        joined = sys.modules["numpy.ma"].concatenate(parts)
        joined.fill_value = parts[0].fill_value
        return joined


class _Sparse(Kind):
    as_array = "toarray()"

    def length(self, value: Any) -> int:
        if value.ndim != 2:
            raise UnfitLeafError("is a sparse array, but no matrix. Use its .toarray().")
        return super().length(value)

    def cut(self, value: Any, rows: Rows) -> Any:
        return super().cut(value.tocsr(), rows).asformat(value.format)

    def row_bytes(self, value: Any) -> int:
        return int(value.data.nbytes + value.indices.nbytes) // max(1, self.length(value))

    def join(self, parts: Sequence[Any]) -> Any:
        return sys.modules["scipy.sparse"].vstack(parts, format=parts[0].format)


class _Pandas(Kind):
    as_array = "to_numpy()"
    to_fit = "return the same columns and dtypes, with reindex(columns=...) and astype"

    def cut(self, value: Any, rows: Rows) -> Any:
        return value.iloc[rows.start : rows.stop]

    def row_bytes(self, value: Any) -> int:
        dtypes = [value.dtype] if value.ndim == 1 else value.dtypes
        return sum(getattr(dtype, "itemsize", 8) for dtype in dtypes)

    def form(self, value: Any) -> Form:
        if value.ndim == 1:
            return [("a Series of {!r}", value.dtype)]
        return [("a column {} of {!r}", repr(name), dtype) for name, dtype in value.dtypes.items()]

    def join(self, parts: Sequence[Any]) -> Any:
        return sys.modules["pandas"].concat(parts)


class _Xarray(Kind):
    """The rows lie along the first dimension, which a Dataset's variables must share."""

    as_array = "to_numpy()"

    def length(self, value: Any) -> int:
        return super().length(self._arrays(value)[0])

    def cut(self, value: Any, rows: Rows) -> Any:
        return value.isel({self._arrays(value)[0].dims[0]: slice(*rows)})

    def row_bytes(self, value: Any) -> int:
        return sum(map(super().row_bytes, self._arrays(value)))

    def form(self, value: Any) -> Form:
        form: Form = [("the type {.__name__}", type(value))]
        for array in self._arrays(value):
            form += [("an array {!r} along {}", array.name, array.dims), _row(array)]
        return form

    def join(self, parts: Sequence[Any]) -> Any:
        along = self._arrays(parts[0])[0].dims[0]
        # Nothing is broadcast or filled in: what does not lie along the rows must be equal.
        options = {"coords": "minimal", "compat": "equals", "join": "exact"}
        return sys.modules["xarray"].concat(parts, along, **options)

    def _arrays(self, value: Any) -> list[Any]:
        arrays = list(value.data_vars.values()) if _is(value, "xarray", "Dataset") else [value]
        if len({array.dims[:1] for array in arrays}) != 1:
            raise UnfitLeafError(
                "is a Dataset whose variables do not all begin with one dimension. Select those "
                'that have rows, and put that dimension first: ds[["a", "b"]].transpose("t", ...).'
            )
        return arrays


ARRAYS, SPARSE = _Arrays(), _Sparse()
_KINDS = (
    ("pandas", ("DataFrame", "Series"), _Pandas()),
    ("scipy.sparse", ("sparray", "spmatrix"), SPARSE),
    ("xarray", ("DataArray", "Dataset"), _Xarray()),
    ("numpy.ma", ("MaskedArray",), _Masked()),
)


def kind_of(value: Any) -> Kind | None:
    """The kind of a plain array, or of a value of a library that we know."""
    if type(value) is np.ndarray:
        return ARRAYS
    return next((kind for module, names, kind in _KINDS if _is(value, module, *names)), None)


class Store(NamedTuple):
    """What matters about an array on a disk. A band is the rows that are compressed together."""

    read_band: int
    write_band: int
    is_writable: bool
    identity: object  # equal for two handles on one array


def store_of(value: Any) -> Store | None:
    """The facts of an h5py dataset or a zarr array that has rows."""
    if _is(value, "h5py", "Dataset") and value.shape:
        band = value.chunks[0] if value.compression else 1
        return Store(band, band, value.file.mode != "r", value.id)
    if _is(value, "zarr", "Array") and value.shape:
        shards = getattr(value, "shards", None) or value.chunks
        identity = str(value.store), value.path
        return Store(max(1, value.chunks[0]), max(1, shards[0]), not value.read_only, identity)
    return None


def _is(value: Any, module: str, *names: str) -> bool:
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


def _row(array: Any) -> tuple[Any, ...]:
    shape = list(array.shape[1:])
    if array.dtype.kind in "US":  # of any width
        return "rows of text{}" if array.dtype.kind == "U" else "rows of bytes{}", shape
    return "rows of {}{}", array.dtype, shape
