"""Text and bytes in arrays. NumPy's fixed-width dtypes drop trailing zeros, and we must not."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def is_text(leaf: Any, kind: str) -> bool:
    """Whether a leaf is a scalar or an array of the dtype kind "U", for `str`, or "S"."""
    if isinstance(leaf, str | bytes):
        return isinstance(leaf, str) == (kind == "U")
    return hasattr(leaf, "dtype") and bool(leaf.dtype.kind == kind)


def differ_in_width(column: Sequence[Any]) -> bool:
    """Whether the leaves are all text, and `dtype_for` may be wider than some array's."""
    is_all_text = any(all(is_text(leaf, kind) for leaf in column) for kind in "US")
    return is_all_text and len({getattr(leaf, "dtype", None) for leaf in column}) > 1


def dtype_for(column: Sequence[Any]) -> np.dtype[Any]:
    """The dtype that holds every character of these leaves, which `is_text` of one kind."""
    scalars = [leaf for leaf in column if isinstance(leaf, str | bytes)]
    if not any(leaf[-1:] in ("\0", b"\0") for leaf in scalars):
        dtypes = {
            np.array(leaf).dtype if isinstance(leaf, str | bytes) else leaf.dtype for leaf in column
        }
        return dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes)
    if isinstance(scalars[0], str):
        return np.dtypes.StringDType()
    is_even = len(scalars) == len(column) and len(set(map(len, scalars))) == 1
    return np.dtype(f"V{len(scalars[0])}" if is_even else object)


def fits(scalar: str | bytes, dtype: np.dtype[Any]) -> bool:
    """Whether one of the dtypes that keep trailing zeros holds it."""
    return dtype.kind == "T" if isinstance(scalar, str) else dtype in (f"V{len(scalar)}", object)


def holds_only_bytes(array: Any) -> bool:
    """Whether an object array is such as `dtype_for` asks for. Its elements cannot change."""
    return all(isinstance(each, bytes) for each in array.flat)
