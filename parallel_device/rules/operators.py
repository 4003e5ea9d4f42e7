"""The operators of reductions: five that have names, ufuncs, and users' own functions."""

import dataclasses
import functools
import hashlib
import inspect
import math
import operator
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True, slots=True)
class Operator:
    """What a reduction folds with.

    One that is in `TABLE` is associative and never raises, so the library may fold with it in
    slices and on any thread. Any other is the user's own code.
    """

    name: str
    function: Callable[[Any, Any], Any]
    exact: Callable[[int, int], int] | None = None  # for Python ints, which must never wrap round
    kinds: str = "biufcmM"  # of dtype, that it can reduce
    code: str | None = None  # a digest of a Python function, which counts in place of its name

    @property
    def is_own(self) -> bool:
        """Whether it is missing from `TABLE`."""
        return self.name not in TABLE

    @property
    def folds_whole(self) -> bool:
        """Whether it is applied to two whole values, and not leaf by leaf."""
        return not isinstance(self.function, np.ufunc)


NAMED = ("sum", "prod", "min", "max", "mean")
TABLE = {
    each.name: each
    for each in (
        Operator("sum", np.add, operator.add, "biufcm"),
        Operator("prod", np.multiply, operator.mul, "biufc"),
        Operator("min", np.minimum, min),
        Operator("max", np.maximum, max),
        Operator("mean", np.add, None, "biufc"),
        Operator("np.add", np.add, operator.add, "biufcm"),
        Operator("np.multiply", np.multiply, operator.mul, "biufc"),
        Operator("np.minimum", np.minimum, min),
        Operator("np.maximum", np.maximum, max),
        Operator("np.fmin", np.fmin, min),
        Operator("np.fmax", np.fmax, max),
        Operator("np.bitwise_and", np.bitwise_and, operator.and_, "biu"),
        Operator("np.bitwise_or", np.bitwise_or, operator.or_, "biu"),
        Operator("np.bitwise_xor", np.bitwise_xor, operator.xor, "biu"),
        Operator("np.gcd", np.gcd, math.gcd, "iu"),
        Operator("np.lcm", np.lcm, math.lcm, "iu"),
        Operator("np.logical_and", np.logical_and, None, "biufc"),
        Operator("np.logical_or", np.logical_or, None, "biufc"),
        Operator("np.logical_xor", np.logical_xor, None, "biufc"),
        Operator("np.hypot", np.hypot, None, "biuf"),
        Operator("np.logaddexp", np.logaddexp, None, "biuf"),
        Operator("np.logaddexp2", np.logaddexp2, None, "biuf"),
    )
}
_OF_ONE_VALUE = (
    *(sum, any, all, math.prod, np.sum, np.prod, np.min, np.max, np.amin, np.amax, np.mean),
    *(np.any, np.all, np.nansum, np.nanprod, np.nanmin, np.nanmax, np.nanmean, np.concatenate),
)


def checked_operator(op: Any, names: Collection[str] = NAMED) -> Operator:
    """The argument `op`: one of `names`, a ufunc, or another function of two values."""
    if isinstance(op, str) and op in names:
        return TABLE[op]
    if isinstance(op, np.ufunc):
        if (op.nin, op.nout) != (2, 1):
            raise InvalidArgumentError(
                f"op must make one value of two, but the ufunc {op.__name__} makes {op.nout} of "
                f"{op.nin}. Pass one such as np.maximum."
            )
        name = op.__name__
        name = f"np.{name}" if vars(np).get(name) is op else f"ufunc {name}"
        return TABLE.get(name) or Operator(name, op)
    if any(op is each for each in _OF_ONE_VALUE):
        raise InvalidArgumentError(
            f"op is the function {op.__name__}, which reduces one value and would misread the "
            f"second. Pass one of {', '.join(map(repr, names))}, in quotes, or a ufunc."
        )
    if callable(op):
        name, code = _identity(op)
        return Operator(name, op, code=code)
    raise InvalidArgumentError(
        f"op must be one of {', '.join(map(repr, names))}, a ufunc, or a function of two values, "
        f"not {checks.shown(op)}"
    )


def _identity(function: Any) -> tuple[str, str | None]:
    """A function's `name` and `code`, which are the same in every process."""
    while isinstance(function, functools.partial):
        function = function.func
    if not hasattr(function, "__name__"):  # an object that can be called
        function = type(function).__call__
    function = inspect.unwrap(function)  # all that one decorator makes have the same code
    if isinstance(code := getattr(function, "__code__", None), CodeType):
        return f"{function.__name__}, with code {_digest(code)}", _digest(code)
    module = getattr(function, "__module__", None) or "builtins"
    return f"{module.lstrip('_')}.{getattr(function, '__qualname__', function.__name__)}", None


@functools.lru_cache(maxsize=64)
def _digest(code: CodeType) -> str:
    """Of what the code does, wherever it is written."""
    text = repr((code.co_code, code.co_names, list(map(_spelled, code.co_consts))))
    return hashlib.blake2b(text.encode(), digest_size=4).hexdigest()


def _spelled(constant: Any) -> str:
    if isinstance(constant, CodeType):
        return _digest(constant)
    if isinstance(constant, frozenset):  # whose order depends on the process
        return repr(sorted(map(repr, constant)))
    return repr(constant)
