"""What becomes of the chunks' results: rows of an output, or terms of a total."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from device_thread.errors import InvalidArgumentError, MismatchError
from parallel_device.host.map.given_output import GivenOutput
from parallel_device.rules import agreement, arrays, folding, trees
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.leaves import Array, Leaf, UnfitLeafError, describe
from parallel_device.rules.operators import checked_operator
from parallel_device.rules.rule import QUIET
from parallel_device.rules.trees import Structure


class Rows(NamedTuple):
    """The bounds of a chunk."""

    start: int
    stop: int

    def __str__(self) -> str:
        return f"rows {self.start}:{self.stop}"


class Chunk(NamedTuple):
    """One chunk's result, taken apart."""

    rows: Rows
    leaves: list[Leaf]
    structure: Structure

    @classmethod
    def of(cls, rows: Rows, result: Any, *, copy: bool) -> "Chunk":
        """`copy` is for one that may have to wait, since the function may reuse its buffers."""
        try:
            leaves, structure = trees.flatten_data(result, "the result")
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"for {rows}, {error}") from None
        return cls(rows, list(map(arrays.snapshot, leaves)) if copy else leaves, structure)


class ChunkResults(ABC):
    """Takes in each chunk's result."""

    in_order: ClassVar[bool]
    """Whether `add` must be called in chunk order, and by one device at a time."""

    @abstractmethod
    def add(self, chunk: Chunk) -> None:
        """Check and take in one chunk's result."""

    @abstractmethod
    def result(self) -> Any:
        """What the caller gets, once every chunk is in."""


class Output(ChunkResults):
    """The arrays that `map` fills. Without `out=`, the first result decides their form."""

    in_order = False

    def __init__(self, rows: int, out: Any, inputs: Sequence[Array]) -> None:
        self._rows = rows
        self._out = out
        self._lock = threading.Lock()  # guards the making of `_form`
        # The arrays, their structure, and what messages call the source of their form.
        self._form: tuple[list[Array], Structure, str] | None = None
        self._given: GivenOutput | None = None
        if out is not None:
            self._given = GivenOutput(out, rows, inputs)
            self._form = self._given.buffers, self._given.structure, "out has"

    def add(self, chunk: Chunk) -> None:
        rows, leaves, structure = chunk
        if not leaves:
            raise InvalidArgumentError(
                f"in map, the function returned no array for {rows}. It must return its rows."
            )
        for index, leaf in enumerate(leaves):
            if agreement.shape(leaf)[:1] != (rows.stop - rows.start,):
                raise MismatchError(
                    f"in map, {trees.path('the result', structure, index)} for {rows} is "
                    f"{describe(leaf)}, not an array of {rows.stop - rows.start} rows. The "
                    "function must return one row for each row. To combine rows, use map_reduce."
                    + trees.asarray_hint(structure, leaves)
                )
        buffers, expected, source = self._form or self._allocate(rows, leaves, structure)
        _require_structure("map", rows, (leaves, structure), source, (buffers, expected))
        for index, (leaf, buffer) in enumerate(zip(leaves, buffers, strict=True)):
            if leaf.dtype != buffer.dtype or leaf.shape[1:] != buffer.shape[1:]:
                raise MismatchError(
                    f"in map, {trees.path('the result', structure, index)} for {rows} has rows of "
                    f"{_describe_row(leaf)}, but {source} rows of {_describe_row(buffer)}. "
                    "Nothing is cast or broadcast to fit: return one dtype and trailing shape."
                )
            # It may be a view of an input that an earlier output is about to overwrite.
            if self._given and self._given.may_alias(leaf, before=index):
                leaves[index] = leaf.copy()
        for leaf, buffer in zip(leaves, buffers, strict=True):
            buffer[rows.start : rows.stop] = leaf

    def result(self) -> Any:
        assert self._form is not None
        return trees.unflatten(self._form[1], self._form[0]) if self._out is None else self._out

    def _allocate(
        self, rows: Rows, leaves: list[Array], structure: Structure
    ) -> tuple[list[Array], Structure, str]:
        with self._lock:
            if self._form is None:
                buffers = [np.empty((self._rows, *x.shape[1:]), x.dtype) for x in leaves]
                self._form = buffers, structure, f"{rows} gave"
            return self._form


class Total(ChunkResults):
    """The running totals of `map_reduce`. They belong to whichever device is adding."""

    in_order = True

    def __init__(self, op: str) -> None:
        self._op = checked_operator(op, ("sum", "prod", "min", "max")).name
        self._totals: list[folding.RunningTotal] = []
        self._first: tuple[list[Leaf], Structure, Rows] | None = None

    def add(self, chunk: Chunk) -> None:
        rows, leaves, structure = chunk
        if self._first is None:
            self._first = leaves, structure, rows
            self._totals = [folding.RunningTotal(self._op) for _ in leaves]
        if structure != self._first[1]:
            source = f"{self._first[2]} gave"
            _require_structure("map_reduce", rows, (leaves, structure), source, self._first[:2])
        for index, (leaf, total) in enumerate(zip(leaves, self._totals, strict=True)):
            try:
                QUIET.copy().run(total.add, leaf)
            except DisagreementError as disagreement:
                where = trees.path("the result", structure, index)
                raise MismatchError(
                    f"in map_reduce, {where} for {rows} is {disagreement.sides[1]}, but earlier "
                    f"rows gave {disagreement.sides[0]}. Every chunk must give the same dtype and "
                    "shape, so reduce over its rows. To keep the rows, use map."
                ) from None
            except UnfitLeafError as unfit:
                where = trees.path("the result", structure, index)
                raise InvalidArgumentError(f"in map_reduce, {where} for {rows} {unfit}") from None

    def result(self) -> Any:
        assert self._first is not None
        return trees.unflatten(self._first[1], [QUIET.copy().run(t.result) for t in self._totals])


def _require_structure(
    call: str,
    rows: Rows,
    got: tuple[list[Leaf], Structure],
    source: str,
    expected: tuple[list[Leaf], Structure],
) -> None:
    if got[1] != expected[1]:
        raise MismatchError(
            f"in {call}, the result for {rows} is {trees.describe_tree(got[1], got[0])}, but "
            f"{source} {trees.describe_tree(expected[1], expected[0])}. "
            "Every chunk must return the same containers and keys."
        )


def _describe_row(array: Array) -> str:
    return f"{array.dtype}{list(array.shape[1:])}"
