"""The operators of reductions."""

from collections.abc import Callable, Sequence
from operator import add, mul
from typing import Any

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": np.add,
}
EXACT: dict[str, Callable[[int, int], int]] = {"sum": add, "prod": mul, "min": min, "max": max}
"""For Python ints, which must never wrap round."""
KINDS = {"sum": "biufcm", "prod": "biufc", "min": "biufcmM", "max": "biufcmM", "mean": "biufc"}
"""The kinds of dtype that each can reduce."""


def checked_operator(op: Any, allowed: Sequence[str] = tuple(UFUNCS)) -> str:
    """Check the name of a reduction."""
    if isinstance(op, str) and op in allowed:
        return op
    raise InvalidArgumentError(
        f"op must be one of {', '.join(map(repr, allowed))}, not {checks.shown(op)}"
    )
