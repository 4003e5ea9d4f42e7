"""The arithmetic of reductions: always a left fold, in the order given."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import arrays
from parallel_device.rules.arrays import Jobs
from parallel_device.rules.trees import Array, UnfitLeafError

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": np.add,
}
_KINDS = {"sum": "biufcm", "prod": "biufc", "min": "biufcmM", "max": "biufcmM", "mean": "biufc"}


def operator(op: Any, allowed: Sequence[str] = tuple(UFUNCS)) -> str:
    """Check the name of a reduction."""
    if isinstance(op, str) and op in allowed:
        return op
    raise InvalidArgumentError(
        f"op must be one of {', '.join(map(repr, allowed))}, not {checks.shown(op)}"
    )


@functools.lru_cache(maxsize=256)
def fold_for(op: str, dtype: np.dtype[Any]) -> "Fold":
    """The fold of `op` on values of `dtype`."""
    return Fold(op, dtype)


class Fold:
    """One operator on one dtype: `functools.reduce(ufunc, values)`, widened where NumPy widens."""

    def __init__(self, op: str, dtype: np.dtype[Any]) -> None:
        if dtype.kind not in _KINDS[op]:
            raise UnfitLeafError(f"has dtype {dtype}, which has no {op}. Pass numbers.")
        self.ufunc = UFUNCS[op]
        self.is_mean = op == "mean"
        self.dtype = dtype.newbyteorder("=")  # of the result
        if self.is_mean and dtype.kind in "biu":
            self.dtype = np.dtype(np.float64)
        elif op == "sum" and dtype.kind == "b":
            self.dtype = np.dtype(np.int64)
        self.wide = np.dtype(np.float32) if self.dtype == np.float16 else self.dtype
        self._is_plain = self.wide == dtype
        # NumPy rounds a complex product differently in place, and in slices of some lengths.
        self._is_fussy = op == "prod" and dtype.kind == "c"
        self.most_at_once = math.inf if self._is_fussy else arrays.LARGE_BYTES  # else in slices

    def prefixes(self, values: Sequence[Array]) -> list[Array]:
        """Fold the first value, the first two, and so on, each into a new array."""
        terms = (value.astype(self.wide, copy=False) for value in values)
        totals = [np.asarray(total) for total in itertools.accumulate(terms, self.ufunc)]
        totals[0] = totals[0].copy()  # only now, since layout can change how a product rounds
        return [self.finish(total, count) for count, total in enumerate(totals, 1)]

    def finish(self, total: Array, count: float) -> Array:
        """The result for a running total of `count` values. It may be `total` itself."""
        if self.is_mean:
            total = np.asarray(total / count)
        return total.astype(self.dtype, order="C", copy=False)

    def whole(self, values: Sequence[Array], weights: Sequence[float] | None = None) -> Array:
        """Fold the values into a new read-only array."""
        first = values[0]
        if self._is_fussy:
            total = np.array(functools.reduce(self.ufunc, values), self.dtype, order="C")
        elif first.nbytes < arrays.ALIGNED_BYTES:
            total = np.empty(first.shape, self.dtype)
            self.into(total, values, weights)
        else:
            total, window = arrays.allocate(first.shape, self.dtype)
            self.into(window, values, weights)
        return arrays.freeze(total)

    def in_slices(
        self,
        targets: Sequence[Array],
        values: Sequence[Array],
        weights: Sequence[float] | None,
        jobs: Jobs,
    ) -> None:
        """Add jobs that fold the values into every target. A target may be one of the values."""
        count = len(targets)
        # Only the first two values are sure to be read before the total is written.
        direct = not any(np.may_share_memory(targets[0], value) for value in values[2:])
        for piece in arrays.slices([*targets, *values]):
            jobs.append(
                functools.partial(self._slice, piece[:count], piece[count:], weights, direct)
            )

    def into(self, out: Array, values: Sequence[Array], weights: Sequence[float] | None) -> None:
        """Fold the values into `out`."""
        ufunc = self.ufunc
        if self._is_plain and weights is None and len(values) > 1:
            ufunc(values[0], values[1], out=out)
            for value in values[2:]:
                ufunc(out, value, out=out)
            if self.is_mean:
                np.divide(out, len(values), out=out)
            return
        terms = (value.astype(self.wide, copy=False) for value in values)
        if weights is not None:
            terms = (term * weight for term, weight in zip(terms, weights, strict=True))
        total = np.asarray(functools.reduce(ufunc, terms))
        out[...] = self.finish(total, len(values) if weights is None else math.fsum(weights))

    def _slice(
        self,
        targets: Sequence[Array],
        values: Sequence[Array],
        weights: Sequence[float] | None,
        direct: bool,
    ) -> None:
        total = targets[0] if direct else np.empty(targets[0].shape, self.dtype)
        self.into(total, values, weights)
        for target in targets[direct:]:
            np.copyto(target, total)
