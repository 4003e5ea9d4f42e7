"""Between NumPy's dtypes and the built-in datatypes."""

from typing import Any

import numpy as np

from .._datatypes import Datatype, for_dtype
from .._uncovered import refusal


def from_numpy_dtype(dtype: Any) -> Datatype:
    """A new handle of the datatype for `dtype`."""
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise ValueError("NumPy datatype with object entries")
    if not dtype.isnative:
        raise ValueError("NumPy datatype with non-native byteorder")
    try:
        return for_dtype(np.dtype(np.int64) if dtype.kind in "mM" else dtype).Dup()
    except KeyError:
        raise refusal(f"from_numpy_dtype of {dtype}, which needs a derived datatype,") from None


def to_numpy_dtype(datatype: Datatype) -> np.dtype[Any]:
    """The dtype of one element."""
    return datatype._state.dtype
