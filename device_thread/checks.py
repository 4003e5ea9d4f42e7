"""Checks of the arguments that many calls share."""

import math
import numbers
import operator
import reprlib
from typing import Any

from device_thread.errors import InvalidArgumentError, printable

_LARGEST = 1 << 1023  # `float` of a larger int may overflow
_MOST_SHOWN = 240  # characters
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlist = _SHORT.maxtuple = _SHORT.maxdict = 8


def shown(value: object) -> str:
    """`repr(value)` for a message: short, and safe even if `repr` raises."""
    try:
        text = printable(_SHORT.repr(value))
    except ValueError:  # Python refuses to print an int of thousands of digits
        return f"<{type(value).__name__}, too long to show>"
    return text if len(text) <= _MOST_SHOWN else text[:_MOST_SHOWN] + "..."


def integer(value: Any, name: str, *, least: int | None = None) -> int:
    """Return `value` as an int. Bools and floats are refused."""
    if type(value) is not int:
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise InvalidArgumentError(f"{name} must be an integer, not {shown(value)}") from None
    if least is not None and value < least:
        raise InvalidArgumentError(f"{name} must be at least {least}, not {shown(value)}")
    return int(value)


def amount(value: Any, name: str, what: str = "a number", *, finite: bool = True) -> float:
    """Return `value` as a float that is neither negative nor NaN."""
    if not isinstance(value, numbers.Real) or value < 0 or value != value:
        raise InvalidArgumentError(f"{name} must be {what}, 0 or more, not {shown(value)}")
    number = math.inf if isinstance(value, int) and value > _LARGEST else float(value)
    if finite and number == math.inf:
        raise InvalidArgumentError(f"{name} must be finite, not {number}")
    return number


def time_limit(value: Any, name: str) -> float:
    """Return a limit in seconds, with infinity for `None`."""
    if value is None:
        return math.inf
    return amount(value, name, "None or a number of seconds", finite=False)


def function(value: object, name: str) -> None:
    """Refuse a `value` that cannot be called."""
    if not callable(value):
        raise InvalidArgumentError(
            f"{name} must be a function, not {shown(value)}. "
            "Pass the function itself, without calling it."
        )
