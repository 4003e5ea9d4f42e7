"""Elements that `.npy` files hold only with pickle, or not at all, as elements that they do hold.

An encoding is "str", "bytes", or the name of a float of ml_dtypes. Floats are stored as their bits.
Text is stored at a fixed width, with a mark at its end that keeps NumPy from dropping zeros.
"""

import re
from typing import Any

import numpy as np

from parallel_device.rules import foreign
from parallel_device.rules.leaves import Array

TEXT: dict[str, np.dtype[Any]] = {"str": np.dtypes.StringDType(), "bytes": np.dtype(object)}
"""The dtypes of text of any length. The only object arrays that are leaves hold bytes."""
_END = b"\x01"
_FLOAT = re.compile(r"bfloat16|float[468]_e\dm\d[a-z0-9]{0,12}", re.ASCII)


def needed_for(dtype: np.dtype[Any]) -> str | None:
    """The encoding of such elements, if they have one."""
    if foreign.is_small_float(dtype) and dtype.isnative:
        return dtype.name
    return next((name for name, text in TEXT.items() if dtype == text), None)


def suits(encoding: str, stored: np.dtype[Any]) -> bool:
    """Whether it is an encoding, and one that gives this dtype. Nothing is imported to tell."""
    if encoding in TEXT:
        return stored.kind == "S" and stored.itemsize > 0
    return bool(_FLOAT.fullmatch(encoding)) and stored == ("u2" if encoding == "bfloat16" else "u1")


def encode(array: Array) -> Array:
    """What to store for an array. It is the same memory, except for text."""
    encoding = needed_for(array.dtype)
    if encoding not in TEXT:
        return array if encoding is None else array.view(f"u{array.itemsize}")
    texts = [(x.encode() if encoding == "str" else x) + _END for x in array.ravel().tolist()]
    return np.array(texts, "S").reshape(array.shape)


def decode(array: Array, encoding: str | None) -> Array:
    """The inverse of `encode`."""
    if encoding not in TEXT:
        return array if encoding is None else array.view(foreign.small_float(encoding))
    texts = array.ravel().tolist()
    texts = [x[:-1].decode(errors="replace") if encoding == "str" else x[:-1] for x in texts]
    return np.array(texts, TEXT[encoding]).reshape(array.shape)
