"""The operators of reductions, on objects and on buffers."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from . import _buffers
from ._buffers import Block
from ._constants import error
from ._handles import PREDEFINED, Handle, predefine


@dataclass(eq=False)
class Operator:
    """What an `Op` refers to."""

    name: str
    on_objects: Callable[[Any, Any], Any]
    kinds: str = ""  # of dtype, that MPI lets it reduce. "B" stands for bytes, and "V" for pairs
    on_arrays: Callable[[Any, Any], Any] | None = None
    own: Callable[..., object] | None = None  # the script's function
    commutes: bool = True

    @property
    def for_device(self) -> str | None:
        """The name of its ufunc, if a device can fold with that and get MPI's result."""
        is_plain = isinstance(self.on_arrays, np.ufunc) and "b" not in self.kinds
        return getattr(self.on_arrays, "__name__", None) if is_plain else None

    def require_fit(self, block: Block) -> None:
        """Refuse a datatype that it is not defined for."""
        element = block.datatype._state
        if (
            self.own is None
            and (element.number.kind if element.signature else "B") not in self.kinds
        ):
            raise error("ERR_OP", f"MPI.{self.name} is not defined for {element.name}.")

    def fold_into(self, first: Block, second: Block) -> None:
        """Set `second` to `first` op `second`."""
        if self.own is not None:
            self.own(first.data.data, second.data.data, second.datatype)
            return
        assert self.on_arrays is not None
        with np.errstate(all="ignore"):
            second.elements[...] = self.on_arrays(first.elements, second.elements)


def _located(is_better: Callable[[Any, Any], Any]) -> tuple[Any, str, Any]:
    """MINLOC or MAXLOC. Of equal values, the one with the lower index wins."""

    def on_objects(x: Any, y: Any) -> Any:
        (u, i), (v, j) = x, y
        return (u, i) if is_better(u, v) else (v, j) if is_better(v, u) or j < i else (u, i)

    def on_arrays(x: Any, y: Any) -> Any:
        is_tie = x["f0"] == y["f0"]
        return np.where(is_better(x["f0"], y["f0"]) | (is_tie & (x["f1"] < y["f1"])), x, y)

    return on_objects, "V", on_arrays


BUILT_IN = {
    each.name: each
    for each in (
        Operator("SUM", operator.add, "iufc", np.add),
        Operator("PROD", operator.mul, "iufc", np.multiply),
        Operator("MAX", max, "iuf", np.maximum),
        Operator("MIN", min, "iuf", np.minimum),
        Operator("BAND", operator.and_, "iuB", np.bitwise_and),
        Operator("BOR", operator.or_, "iuB", np.bitwise_or),
        Operator("BXOR", operator.xor, "iuB", np.bitwise_xor),
        Operator("LAND", lambda x, y: bool(x) and bool(y), "iub", np.logical_and),
        Operator("LOR", lambda x, y: bool(x) or bool(y), "iub", np.logical_or),
        Operator("LXOR", lambda x, y: bool(x) != bool(y), "iub", np.logical_xor),
        Operator("MAXLOC", *_located(operator.gt)),
        Operator("MINLOC", *_located(operator.lt)),
        Operator("REPLACE", lambda x, y: y, commutes=False),
        Operator("NO_OP", lambda x, y: x, commutes=False),
    )
}


class Op(Handle[Operator], error_class="ERR_OP"):
    def __call__(self, x: Any, y: Any, /) -> Any:
        return self._state.on_objects(x, y)

    @classmethod
    def Create(cls, function: Callable[..., Any], commute: bool = False) -> Self:
        def on_objects(x: Any, y: Any) -> Any:
            return function(x, y, None)

        return cls._of(Operator("its own", on_objects, own=function, commutes=bool(commute)))

    def Is_commutative(self) -> bool:
        return self._state.commutes

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        first, second = _buffers.one(inbuf, writes=False), _buffers.one(inoutbuf, writes=True)
        require_alike(first, second)
        self._state.require_fit(first)
        self._state.fold_into(first, second)

    is_commutative, is_predefined = property(Is_commutative), property(Handle._is_predefined)


def require_alike(sent: Block, filled: Block, times: int = 1) -> None:
    """A reduction's buffers have one datatype, and the first is `times` as long."""
    if sent.datatype != filled.datatype:
        raise ValueError(f"mismatch in send and receive MPI datatypes: {sent} and {filled}")
    if len(sent.data) != times * len(filled.data):
        raise ValueError(
            f"mismatch in send count {len(sent.elements) // times} and receive count "
            f"{len(filled.elements)}"
        )


for _operator in BUILT_IN.values():
    predefine(_operator.name, Op._of(_operator))
predefine("OP_NULL", Op())
SUM: Any = PREDEFINED["SUM"]
