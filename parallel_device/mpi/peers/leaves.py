"""A tree's leaves in a packet: the form of each, and the values of those small enough to ride."""

import pickle
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray  # quicker than `np.ndarray`, on the way of every leaf

from device_thread.errors import InvalidArgumentError, brief
from parallel_device.mpi.wire import packing
from parallel_device.rules.leaves import SCALARS, Leaf, describe

RIDES_BYTES = 64 << 10
"""What the members of a call may let ride between them, of each leaf."""

SCALAR, NUMBER, ARRAY, LARGE, PICKLED = range(5)
"""How a leaf travels. A `LARGE` array follows by itself, and `NUMBER` is a NumPy scalar."""
Form: TypeAlias = tuple[int, Any, tuple[int, ...]]
"""How it travels, its dtype or a name for that, and its shape."""

_SCALARS: dict[type, Form] = {kind: (SCALAR, kind.__name__, ()) for kind in SCALARS}
_PICKLED: Form = PICKLED, None, ()
_LAST_NUMBER = np.dtype(np.clongdouble).num


def encode(leaves: Sequence[Leaf], most: float) -> tuple[tuple[Form, ...], list[Any]]:
    """The leaves' forms, and their values as plain data: `None` for arrays over `most` bytes."""
    forms, values = [], []
    for leaf in leaves:
        kind = type(leaf)
        value = leaf
        if kind in SCALARS:
            form = _SCALARS[kind]
        elif kind is ndarray and leaf.itemsize and not leaf.dtype.hasobject:
            if leaf.nbytes > most and leaf.ndim:
                form, value = (LARGE, _spelled(leaf.dtype), leaf.shape), None
            else:
                form, value = (ARRAY, _spelled(leaf.dtype), leaf.shape), leaf.tobytes()
        elif isinstance(leaf, np.generic) and leaf.dtype.num <= _LAST_NUMBER:
            form, value = (NUMBER, _spelled(leaf.dtype), ()), leaf.tobytes()
        else:
            form, value = _PICKLED, _dumps(leaf)
        forms.append(form)
        values.append(value)
    return tuple(forms), values


def encode_whole(leaves: Sequence[Leaf]) -> tuple[tuple[Form, ...], list[Any]]:
    """As `encode`, but every leaf rides, with its layout in memory."""
    return (_PICKLED,) * len(leaves), list(map(_dumps, leaves))


def decode(forms: Sequence[Form], values: list[Any]) -> list[Leaf]:
    """Turn `values` into read-only leaves, in place. Those of large arrays stay as they are."""
    for index, (how, dtype, shape) in enumerate(forms):
        if how == ARRAY:
            values[index] = ndarray(shape, dtype, values[index])
        elif how == NUMBER:
            values[index] = ndarray((), dtype, values[index])[()]
        elif how == PICKLED:
            values[index] = pickle.loads(values[index])
    return values


def _dumps(leaf: Leaf) -> bytes:
    try:
        return packing.dumps(leaf)
    except (TypeError, pickle.PickleError) as error:
        raise InvalidArgumentError(
            f"x holds a {describe(leaf)} that cannot be copied to another process, because a "
            f"function or class in it cannot be pickled: {brief(error)}. Pass plain data."
        ) from None


def _spelled(dtype: np.dtype[Any]) -> Any:
    """A plain dtype as its character, which pickles many times faster."""
    is_plain = dtype.num <= _LAST_NUMBER and dtype.isnative and dtype.metadata is None
    return dtype.char if is_plain else dtype
