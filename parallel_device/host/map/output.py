"""The output of `map`: the chunks' results, one below the other."""

import threading
from typing import Any

import numpy as np

from device_thread.errors import InvalidArgumentError, MismatchError
from parallel_device.host.map import kinds
from parallel_device.host.map.inputs import Inputs
from parallel_device.host.map.kinds import Form, Kind, Rows
from parallel_device.host.map.results import Chunk, ChunkResults, Parts, take_apart
from parallel_device.rules import trees
from parallel_device.rules.leaves import Array, UnfitLeafError, as_leaf, describe, is_object

_FOR_ROWS = (
    "If a row needs its neighbours, as in np.diff, pass halo= and pad the result. If each row is "
    "kept or dropped on its own, as in a filter, pass {}. For sums and the like, use map_reduce."
)
_FOR_HALOS = (
    'That includes the halo, which map then drops. Pad the result, as np.convolve(..., "same") '
    "does. To filter, return a mask, and then index with that."
)
_SCALARS = (
    "A list of numbers or strings is a tree of scalars; for an array, use np.asarray. "
    "To combine rows, use map_reduce."
)


class Output(ChunkResults):
    """Checks that each leaf of a result has its rows, and drops those of the halo."""

    def __init__(self, inputs: Inputs, ragged: bool, for_filters: str) -> None:
        self._ragged = ragged
        self._axis = inputs.axis
        self._remedy = _FOR_HALOS if inputs.halo else _FOR_ROWS.format(for_filters)

    @staticmethod
    def pack(result: Any) -> Parts:
        return take_apart("map", result, _admit)

    def accept(self, rows: Rows, window: Rows, packed: Parts) -> Chunk:
        chunk = Chunk(rows, *packed)
        if not chunk.leaves:
            raise InvalidArgumentError(
                f"in map, the function returned no array for {rows}. It must return its rows, "
                "and with ragged=True an array of no rows where it has none."
            )
        for index, leaf in enumerate(chunk.leaves):
            kind = kinds.kind_of(leaf)
            if kind is None or getattr(leaf, "ndim", None) == 0:
                raise MismatchError(
                    f"in map, {chunk.name(index)} is {_describe(leaf)}, not an array of rows. "
                    + ("To combine rows, use map_reduce." if chunk.structure is None else _SCALARS)
                )
            if self._axis is not None:
                try:
                    kinds.row_axis(leaf, self._axis)
                except UnfitLeafError as unfit:
                    raise MismatchError(f"in map, {chunk.name(index)} {unfit}") from None
            if not self._ragged and kind.length(leaf) != window.stop - window.start:
                raise MismatchError(
                    f"in map, {chunk.name(index)} is {_describe(leaf)}, not an array of "
                    f"{window.stop - window.start} rows. The function must return one row for each "
                    f"row that it gets. {self._remedy}"
                )
            if window != rows:
                own = Rows(rows.start - window.start, rows.stop - window.start)
                chunk.leaves[index] = kind.cut(leaf, own)
        return chunk


class NewOutput(Output):
    """Without `out=`. The first result to arrive decides the form."""

    in_order = False

    def __init__(self, inputs: Inputs, ragged: bool) -> None:
        super().__init__(inputs, ragged, "ragged=True")
        self._rows = inputs.rows
        self._lock = threading.Lock()  # guards the making of `_first` and of each column
        self._first: tuple[trees.Structure, str] | None = None  # and what errors say of it
        self._columns: dict[int, _Column] = {}  # by the index of their leaf
        self._empty: dict[int, _Column] = {}  # chunk 0's, for leaves that may never get any rows

    def add(self, chunk: Chunk) -> None:
        structure, expected = self._first or self._begin(chunk)
        if chunk.structure != structure:
            raise chunk.other_structure("map", expected)
        for index, leaf in enumerate(chunk.leaves):
            kind = kinds.kind_of(leaf)
            assert kind is not None
            # What a filter has emptied has no say, since `np.array([])` is float64, for one.
            if not self._ragged or kind.length(leaf):
                column = self._columns.get(index) or self._add_column(chunk, index, kind)
                column.add(chunk, index, kind)
            elif chunk.rows.start == 0:
                self._empty[index] = _Column(chunk, index, kind)
                self._empty[index].add(chunk, index, kind)

    def result(self) -> Any:
        assert self._first is not None
        columns = self._empty | self._columns
        leaves = [columns[index].result() for index in range(len(columns))]
        return trees.unflatten(self._first[0], leaves)

    def _begin(self, chunk: Chunk) -> tuple[trees.Structure, str]:
        first = chunk.structure, chunk.as_expected()
        with self._lock:
            self._first = self._first or first
            return self._first

    def _add_column(self, chunk: Chunk, index: int, kind: Kind) -> "_Column":
        column = _Column(chunk, index, kind)
        with self._lock:
            if index not in self._columns:
                if not self._ragged:
                    column.allocate(self._rows, chunk.leaves[index])
                self._columns[index] = column
            return self._columns[index]


class _Column:
    """One leaf of all the results. Each chunk writes to a place of its own in it."""

    def __init__(self, chunk: Chunk, index: int, kind: Kind) -> None:
        self._kind, self._library = kind, chunk.libraries.get(index)
        self._form, self._source = _form(chunk, index, kind), chunk.rows
        self._parts: dict[int, Any] = {}  # by the first row of their chunk
        self._array: Array | None = None

    def allocate(self, rows: int, leaf: Any) -> None:
        """Fill one array as the results come, if `leaf` settles its dtype. Else they are joined."""
        if self._kind is kinds.ARRAYS and leaf.dtype.kind not in "US":
            self._array = np.empty((rows, *leaf.shape[1:]), leaf.dtype)

    def add(self, chunk: Chunk, index: int, kind: Kind) -> None:
        if (form := _form(chunk, index, kind)) != self._form:
            got, had = kinds.first_difference(form, self._form)
            raise MismatchError(
                f"in map, {chunk.name(index)} has {got}, but {self._source} gave {had}. "
                f"Nothing is cast or broadcast to fit: {kind.to_fit}."
            )
        if self._array is None:
            self._parts[chunk.rows.start] = chunk.leaves[index].copy()
        else:
            self._array[chunk.rows.start : chunk.rows.stop] = chunk.leaves[index]

    def result(self) -> Any:
        whole = self._array
        if whole is None:
            whole = self._kind.join([self._parts.pop(start) for start in sorted(self._parts)])
        return whole if self._library is None else self._library.wrap(whole)


def _admit(value: Any) -> Any:
    if (kind := kinds.kind_of(value)) is not None:
        if getattr(value, "ndim", None) != 0:
            kind.length(value)  # here its refusal gets the leaf's name
        return value
    if is_object(value):
        raise UnfitLeafError(
            f"is a {type(value).__name__}, which map cannot join. If it holds rows, return "
            "np.asarray(...) of it. To fold objects, use map_reduce with a function as op=."
        )
    return as_leaf(value)


def _form(chunk: Chunk, index: int, kind: Kind) -> Form:
    form = kind.form(chunk.leaves[index])
    return [("a {.noun}", chunk.libraries[index]), *form] if index in chunk.libraries else form


def _describe(leaf: Any) -> str:
    kind = kinds.kind_of(leaf)
    if kind is None or kind is kinds.ARRAYS:
        return describe(leaf)
    rows = f"{kind.length(leaf)} rows" if getattr(leaf, "ndim", 1) else "one value"
    return f"a {type(leaf).__name__} of {rows}"
