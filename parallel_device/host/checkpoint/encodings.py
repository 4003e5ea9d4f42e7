"""Elements that `.npy` files hold only with pickle, or not at all, as elements that they do hold.

An encoding is "str", "bytes", or the name of a float of ml_dtypes. Floats are stored as their bits.
Text is stored at a fixed width, with a mark at its end that keeps NumPy from dropping zeros.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device.rules import foreign
from parallel_device.rules.leaves import Array, UnfitLeafError

TEXT: dict[str, np.dtype[Any]] = {"str": np.dtypes.StringDType(), "bytes": np.dtype(object)}
"""The dtypes of text of any length. The only object arrays that are leaves hold bytes."""
MAX_PADDING, FREE_PADDING = 32, 64 << 20
"""Padded text may take so many times its own size, and so many bytes more."""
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


class TextSize(NamedTuple):
    """How much text an array holds. Lengths include the mark at the end."""

    elements: int
    total: int
    longest: int

    @classmethod
    def of(cls, array: Array) -> "TextSize":
        """Measure an array whose dtype is in `TEXT`."""
        lengths = list(map(len, _marked(array)))
        return cls(len(lengths), sum(lengths), max(lengths, default=0))


def require_even(sizes: Sequence[TextSize]) -> None:
    """Refuse the components of a leaf if one width for all would be mostly padding."""
    elements, totals, widths = zip(*sizes, strict=True)
    if (padded := sum(elements) * max(widths)) > MAX_PADDING * sum(totals) + FREE_PADDING:
        raise UnfitLeafError(
            f"has {sum(totals):,} bytes of text, which would take {padded:,} at the width of its "
            "longest element. Save x.tolist(), or device.concatenate(x).tolist() for a tensor."
        )


def encode(array: Array) -> Array:
    """What to store for an array. It is the same memory, except for text."""
    encoding = needed_for(array.dtype)
    if encoding not in TEXT:
        return array if encoding is None else array.view(f"u{array.itemsize}")
    return np.array(_marked(array), "S").reshape(array.shape)


def decode(array: Array, encoding: str | None) -> Array:
    """The inverse of `encode`."""
    if encoding not in TEXT:
        return array if encoding is None else array.view(foreign.small_float(encoding))
    texts = array.ravel().tolist()
    texts = [x[:-1].decode(errors="replace") if encoding == "str" else x[:-1] for x in texts]
    return np.array(texts, TEXT[encoding]).reshape(array.shape)


def _marked(array: Array) -> list[bytes]:
    return [(x.encode() if isinstance(x, str) else x) + _END for x in array.ravel().tolist()]
