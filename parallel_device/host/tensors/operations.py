"""NumPy's operators, functions and methods for tensors. Each hands one call to `_apply`."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from device_thread.errors import InvalidArgumentError
from parallel_device.rules.leaves import DeviceLocal

_WRITE_TO_FIRST_ARGUMENT = frozenset(
    {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
)
_WRITE_TO_A_FILE = frozenset({np.save, np.savetxt, np.savez, np.savez_compressed})


class TensorUseError(InvalidArgumentError, TypeError):
    """A tensor was used in a way that only an array can be. Python's protocols want a TypeError."""


def in_place_error(use: str, instead: str = "Compute a new tensor instead") -> TensorUseError:
    """The error for an attempt to write to a tensor, or from one into a host array."""
    return TensorUseError(
        f"{use} works in place, but a ParallelTensor is immutable and has a value on each device. "
        f"{instead}, or work on a copy inside device.execute."
    )


def _unary(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda self: self._apply(fn.__name__, fn, (self,))


def _binary(fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._apply(fn.__name__, fn, (self, other))


def _reflected(fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._apply(fn.__name__, fn, (other, self))


def _refused(use: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise in_place_error(use, f"Write `{instead}`")

    return refuse


def _arithmetic(symbol: str, fn: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], ...]:
    """An operator, its reflected form, and its in-place form."""
    return _binary(fn), _reflected(fn), _refused(f"`t {symbol}= x`", f"t = t {symbol} x")


def _call_method(name: str, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(array, name)(*args, **kwargs)


def _method(name: str) -> Callable[..., Any]:
    def method(self: Operations, /, *args: Any, **kwargs: Any) -> Any:
        return self._apply(name, partial(_call_method, name), (self, *args), kwargs)

    method.__name__, method.__doc__ = name, f"`ndarray.{name}` of each component, as one step."
    return method


def _attribute(name: str) -> Any:
    return property(
        lambda self: self._apply(name, operator.attrgetter(name), (self,)),
        doc=f"`ndarray.{name}` of each component, as one step.",
    )


class Operations(DeviceLocal):
    """What makes a `ParallelTensor` look like an array."""

    __slots__ = ()

    @abstractmethod
    def _apply(
        self,
        name: str,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        refusal: Exception | None = None,
    ) -> Any:
        """Call `fn` component by component, or raise `refusal` if that would take a step."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        refusal = in_place_error(f"np.{ufunc.__name__}.at") if method == "at" else None
        fn = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._apply(ufunc.__name__, fn, inputs, kwargs, refusal)

    def __array_function__(
        self, fn: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        refusal = None
        if fn in _WRITE_TO_FIRST_ARGUMENT:
            refusal = in_place_error(f"np.{fn.__name__}")
        elif fn in _WRITE_TO_A_FILE:
            refusal = TensorUseError(
                f"np.{fn.__name__} of a ParallelTensor would have every device write the same "
                "file. Pass it device.concatenate(t) or one of device.unpack(t)."
            )
        return self._apply(fn.__name__, fn, args, kwargs, refusal)

    __add__, __radd__, __iadd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__, __isub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__, __imul__ = _arithmetic("*", operator.mul)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("@", operator.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__, __imod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__, __ipow__ = _arithmetic("**", operator.pow)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(">>", operator.rshift)
    __and__, __rand__, __iand__ = _arithmetic("&", operator.and_)
    __or__, __ror__, __ior__ = _arithmetic("|", operator.or_)
    __xor__, __rxor__, __ixor__ = _arithmetic("^", operator.xor)
    __divmod__, __rdivmod__ = _binary(divmod), _reflected(divmod)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)
    __getitem__ = _binary(operator.getitem)
    __setitem__ = _refused("`t[i] = x`", "t = np.where(mask, x, t)")

    T, mT, real, imag = map(_attribute, ("T", "mT", "real", "imag"))
    size, nbytes = map(_attribute, ("size", "nbytes"))

    all, any, argmax, argmin = map(_method, ("all", "any", "argmax", "argmin"))
    argpartition, argsort, astype = map(_method, ("argpartition", "argsort", "astype"))
    choose, clip, compress, conj = map(_method, ("choose", "clip", "compress", "conj"))
    conjugate, copy, cumprod, cumsum = map(_method, ("conjugate", "copy", "cumprod", "cumsum"))
    diagonal, dot, flatten, max = map(_method, ("diagonal", "dot", "flatten", "max"))
    mean, min, nonzero, prod = map(_method, ("mean", "min", "nonzero", "prod"))
    ravel, repeat, reshape, round = map(_method, ("ravel", "repeat", "reshape", "round"))
    searchsorted, squeeze, std, sum = map(_method, ("searchsorted", "squeeze", "std", "sum"))
    swapaxes, take, trace, transpose = map(_method, ("swapaxes", "take", "trace", "transpose"))
    var, view = map(_method, ("var", "view"))

    fill = _refused("t.fill", "t = np.full_like(t, x)")
    partition = _refused("t.partition", "t = np.partition(t, k)")
    put = _refused("t.put", "t = np.where(mask, x, t)")
    resize = _refused("t.resize", "t = np.resize(t, shape)")
    sort = _refused("t.sort", "t = np.sort(t)")
