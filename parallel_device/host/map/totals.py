"""The total of `map_reduce`. Whatever changes in one belongs to the device that is adding."""

from typing import Any

import numpy as np

from device_thread.errors import InvalidArgumentError, MismatchError
from parallel_device.host.map.kinds import Rows
from parallel_device.host.map.results import Chunk, ChunkResults, Parts, take_apart
from parallel_device.rules import agreement, arrays, folding, trees
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.foreign import Library
from parallel_device.rules.leaves import SCALARS, Leaf, UnfitLeafError, as_leaf, is_object
from parallel_device.rules.objects import pickled
from parallel_device.rules.operators import Operator, checked_operator
from parallel_device.rules.rule import QUIET
from parallel_device.runtime.failures import outcomes

_OWN_OPERATOR = (
    "To fold other values, pass a function of two results as op=. For a sum, operator.add suits "
    "lists, sparse matrices and Counters, which count by keys that differ. For pandas, use "
    "lambda a, b: a.add(b, fill_value=0)."
)


def total_for(op: Any) -> ChunkResults:
    """What folds the chunks' results with the argument `op`."""
    operator = checked_operator(op, ("sum", "prod", "min", "max"))
    return _WholeTotal(operator) if operator.folds_whole else _LeafTotals(operator)


class _WholeTotal(ChunkResults):
    """For a function of two whole values. It gets copies, and so may change them."""

    in_order = True

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._total: Any = None

    @staticmethod
    def pack(result: Any) -> Any:
        return pickled(result, "in map_reduce, the result").load()

    def accept(self, rows: Rows, window: Rows, packed: Any) -> tuple[Rows, Any]:
        return rows, packed

    def add(self, accepted: tuple[Rows, Any]) -> None:
        rows, value = accepted
        try:
            self._total = self._operator.function(self._total, value) if rows.start else value
        except Exception as error:
            _note(error, self._operator, rows)
            raise

    def result(self) -> Any:
        return self._total


class _LeafTotals(ChunkResults):
    """For a name or a ufunc, which is applied leaf by leaf."""

    in_order = True

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._first: Chunk | None = None
        self._totals: list[folding.RunningTotal | _UfuncTotal] = []
        self._libraries: dict[int, Library] = {}

    @staticmethod
    def pack(result: Any) -> Parts:
        return take_apart("map_reduce", result, _admit)

    def accept(self, rows: Rows, window: Rows, packed: Parts) -> Chunk:
        leaves, structure, libraries = packed
        return Chunk(rows, list(map(arrays.snapshot, leaves)), structure, libraries)

    def add(self, chunk: Chunk) -> None:
        first, operator = self._first, self._operator
        if first is None:
            self._first = chunk
            self._totals = [
                _UfuncTotal(operator) if operator.is_own else folding.RunningTotal(operator.name)
                for _ in chunk.leaves
            ]
        elif chunk.structure != first.structure:
            raise chunk.other_structure("map_reduce", first.as_expected(), f" {_OWN_OPERATOR}")
        self._libraries |= chunk.libraries
        for index, (leaf, total) in enumerate(zip(chunk.leaves, self._totals, strict=True)):
            try:
                QUIET.copy().run(total.add, leaf)
            except DisagreementError as disagreement:
                raise _mismatch(chunk.name(index), disagreement) from None
            except UnfitLeafError as unfit:
                raise InvalidArgumentError(
                    f"in map_reduce, {chunk.name(index)} {unfit} {_OWN_OPERATOR}"
                ) from None
            except Exception as error:
                _note(error, operator, chunk.rows)
                raise

    def result(self) -> Any:
        assert self._first is not None
        leaves = [QUIET.copy().run(total.result) for total in self._totals]
        for index, library in self._libraries.items():
            leaves[index] = library.wrap(np.asarray(leaves[index]))
        return trees.unflatten(self._first.structure, leaves)


class _UfuncTotal:
    """As `folding.RunningTotal`, for a ufunc of which we know nothing."""

    def __init__(self, operator: Operator) -> None:
        self._ufunc = operator.function
        self._first: Leaf = None
        self._total: Leaf = None

    def add(self, value: Leaf) -> None:
        if self._first is None:
            self._first = self._total = value
        else:
            agreement.same_shape(agreement.same_dtype([self._first, value]), "")
            self._total = self._ufunc(self._total, value)

    def result(self) -> Leaf:
        total = np.array(self._total)
        if type(self._first) in SCALARS and not total.ndim:
            return total.item()
        return total[()] if isinstance(self._first, np.generic) else total


def _admit(value: Any) -> Leaf:
    if is_object(value):
        raise UnfitLeafError(
            f"is a {type(value).__name__}, and not an array or a scalar. {_OWN_OPERATOR}"
        )
    return as_leaf(value)


def _mismatch(name: str, disagreement: DisagreementError) -> MismatchError:
    remedy = "Convert it with astype."
    if disagreement.what == "shape":
        remedy = (
            "Reduce over its rows, to one shape. To keep the rows, use map, with ragged=True if "
            "the function drops or adds some."
        )
    return MismatchError(
        f"in map_reduce, {name} is {disagreement.sides[1]}, but earlier rows gave "
        f"{disagreement.sides[0]}. Every chunk must give the same dtype and shape. {remedy}"
    )


def _note(error: Exception, operator: Operator, rows: Rows) -> None:
    outcomes.add_note(error, f"Raised in the operator of map_reduce, {operator.name}, on {rows}")
