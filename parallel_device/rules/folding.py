"""The arithmetic of reductions: always a left fold, in the order given."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from parallel_device.rules import agreement, aliasing, arrays, foreign
from parallel_device.rules.arrays import Jobs
from parallel_device.rules.leaves import SCALARS, Array, Leaf, UnfitLeafError
from parallel_device.rules.operators import TABLE


@functools.lru_cache(maxsize=256, typed=True)  # C's long and long long are equal dtypes
def fold_for(op: str, dtype: Any) -> "Fold":
    """The fold of `op` on values of `dtype`."""
    if not isinstance(dtype, foreign.SmallFloat):
        return Fold(op, dtype)
    fold = Fold(op, np.dtype(np.float16))  # it is for phantoms, which only ask for its dtype
    if fold.dtype == np.float16:
        fold.dtype = cast(Any, dtype)
    return fold


class Fold:
    """One operator on one dtype: `functools.reduce(ufunc, values)`, widened where NumPy widens."""

    def __init__(self, op: str, dtype: np.dtype[Any]) -> None:
        kinds = TABLE[op].kinds
        if foreign.kind_of(dtype) not in kinds:
            wanted = "numbers" if "c" in kinds else "real numbers" if "f" in kinds else "integers"
            raise UnfitLeafError(f"has dtype {dtype}, which has no {op}. Pass {wanted}.")
        self.ufunc = cast(np.ufunc, TABLE[op].function)
        self.is_mean = op == "mean"
        self.dtype = dtype.newbyteorder("=")  # of the result
        if self.is_mean and dtype.kind in "biu":
            self.dtype = np.dtype(np.float64)
        elif op == "sum" and dtype.kind == "b":
            self.dtype = np.dtype(np.int64)
        elif dtype.kind not in "mM":
            self.dtype = self.ufunc.resolve_dtypes((self.dtype, self.dtype, None))[-1]
        is_narrow = self.dtype == np.float16 or foreign.is_small_float(self.dtype)
        self.wide = np.dtype(np.float32) if is_narrow else self.dtype
        self._is_plain = self.wide == dtype  # nothing is converted
        self._is_bare = self._is_plain and not self.is_mean  # the ufunc alone does it all
        # NumPy rounds a complex product differently in place, and in slices of some lengths.
        self._is_fussy = self.ufunc is np.multiply and dtype.kind == "c"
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
        is_bare = self._is_bare and weights is None and first.nbytes < arrays.ALIGNED_BYTES
        if is_bare or self._is_fussy:
            total = functools.reduce(self.ufunc, values)
            total = np.asarray(total.copy() if total is first else total, self.dtype, "C")
            total.setflags(write=False)
        else:
            total, window = arrays.allocate(first.shape, self.dtype)
            self.into(window, values, weights)
        return total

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
        direct = not any(aliasing.may_alias(targets[0], value) for value in values[2:])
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


class RunningTotal:
    """A fold of values that come one at a time. They must not change afterwards."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._first: Leaf = None  # promoted as far as the values so far require
        self._total: Leaf = None
        self._fold: Fold | None = None  # once a NumPy value has settled the dtype

    def add(self, value: Leaf) -> None:
        """Check a value against those before it, and fold it in."""
        fold, first = self._fold, self._first
        alike = type(value) is type(first)
        if fold and alike and value.dtype == first.dtype and value.shape == first.shape:
            self._total = fold.ufunc(self._total, np.asarray(value, fold.wide))
            return
        if self._total is None:
            self._first = value
        first, value = agreement.same_dtype([self._first, value])
        agreement.same_shape([first, value], "")
        if type(value) in SCALARS or type(self._first) in SCALARS:
            self._first = first if type(first) in SCALARS or first.ndim else first[()]
        if type(value) is int and (exact := TABLE[self._op].exact):
            self._total = value if self._total is None else exact(int(self._total), value)
            return
        if type(self._total) is int:  # exact so far, so it may have outgrown the value's dtype
            agreement.same_dtype([self._total, value])
        fold = fold_for(self._op, np.asarray(value).dtype)
        self._fold = None if type(value) in SCALARS else fold
        term = np.asarray(value, fold.wide)
        earlier = self._total
        self._total = term if earlier is None else fold.ufunc(np.asarray(earlier, fold.wide), term)

    def result(self) -> Leaf:
        """The total: a new array, or a scalar of the kind that was added."""
        if type(self._total) is int:
            return self._total
        total = np.array(self._total, fold_for(self._op, np.asarray(self._first).dtype).dtype)
        if type(self._first) in SCALARS:
            return total.item()
        return total[()] if isinstance(self._first, np.generic) else total
