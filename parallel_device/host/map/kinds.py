"""The kinds of value that have rows: how each is measured, cut and joined.

No library is imported to recognise its values: until somebody has imported it, there are none.
"""

import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from device_thread.errors import MismatchError
from parallel_device.rules.leaves import Array, UnfitLeafError

Form: TypeAlias = list[tuple[Any, ...]]
"""What parts must have in common to be joined. Each item is a format string and its values."""
AxisName: TypeAlias = Hashable | None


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

    def memory(self, value: Any) -> list[Array]:
        """The arrays in memory that hold its rows, and that an `out=` could overlap."""
        return []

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

    def memory(self, value: Any) -> list[Array]:
        return [each for each in (value.data, value.mask) if each.ndim]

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
    to_fit = (
        "return the same columns and dtypes, with reindex(columns=...) and astype. "
        "Categories need one pd.CategoricalDtype that lists them all"
    )

    def cut(self, value: Any, rows: Rows) -> Any:
        return value.iloc[rows.start : rows.stop]

    def row_bytes(self, value: Any) -> int:
        dtypes = [value.dtype] if value.ndim == 1 else value.dtypes
        return sum(getattr(dtype, "itemsize", 8) for dtype in dtypes)

    def memory(self, value: Any) -> list[Array]:
        columns = [value] if value.ndim == 1 else [column for _, column in value.items()]
        return [each.to_numpy() for each in columns if isinstance(each.dtype, np.dtype)]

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

    def memory(self, value: Any) -> list[Array]:
        # xarray has no public way to tell whether `values` would read a whole file.
        return [array.values for array in self._arrays(value) if array._in_memory]

    def row_axis(self, value: Any, known: AxisName) -> AxisName:
        arrays = self._arrays(value)
        if any(known in array.dims[1:] for array in arrays):
            raise UnfitLeafError(
                f"does not begin with the dimension {known!r}, along which the rows are cut. "
                f"Use its .transpose({known!r}, ...)."
            )
        return arrays[0].dims[0] if known is None else known

    def form(self, value: Any) -> Form:
        form: Form = [("the type {.__name__}", type(value))]
        for array in self._arrays(value):
            form += [("an array {!r} along {}", array.name, array.dims), _row(array)]
        return form

    def join(self, parts: Sequence[Any]) -> Any:
        along = self._arrays(parts[0])[0].dims[0]
        # Nothing is broadcast or filled in: what does not lie along the rows must be equal.
        options = {"coords": "minimal", "compat": "equals", "join": "exact"}
        try:
            return sys.modules["xarray"].concat(parts, along, **options)
        except ValueError as error:
            raise MismatchError(
                f"in map, the chunks' results cannot be joined along {along!r}. Coordinates that "
                "do not lie along it must be the same in all, so remove the others with drop_vars."
            ) from error

    def _arrays(self, value: Any) -> list[Any]:
        arrays = list(value.data_vars.values()) if _is(value, "xarray", "Dataset") else [value]
        if len({array.dims[:1] for array in arrays}) != 1:
            raise UnfitLeafError(
                "is a Dataset whose variables do not all begin with one dimension. Select those "
                'that have rows, and put that dimension first: ds[["a", "b"]].transpose("t", ...).'
            )
        return arrays


ARRAYS, SPARSE, _XARRAY = _Arrays(), _Sparse(), _Xarray()
_KINDS = (
    ("pandas", ("DataFrame", "Series"), _Pandas()),
    ("scipy.sparse", ("sparray", "spmatrix"), SPARSE),
    ("xarray", ("DataArray", "Dataset"), _XARRAY),
    ("numpy.ma", ("MaskedArray",), _Masked()),
)


def kind_of(value: Any) -> Kind | None:
    """The kind of a plain array, or of a value of a library that we know."""
    if type(value) is np.ndarray:
        return ARRAYS
    return next((kind for module, names, kind in _KINDS if _is(value, module, *names)), None)


def row_axis(value: Any, known: AxisName) -> AxisName:
    """The name of the axis that is cut, if it is `known` or `value` names it. It must be first."""
    return _XARRAY.row_axis(value, known) if kind_of(value) is _XARRAY else known


def first_difference(a: Form, b: Form) -> tuple[str, str]:
    """What each of two unequal forms has where they part."""
    pairs = itertools.zip_longest(a, b, fillvalue=("nothing in its place",))
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    return str.format(*ours), str.format(*theirs)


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
