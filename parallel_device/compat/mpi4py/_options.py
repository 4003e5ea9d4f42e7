"""Reading `mpi4py.rc`, and the environment variables that go before it."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from . import Rc, rc
from ._pickling import pickle

THREAD_LEVELS = "single", "funneled", "serialized", "multiple"

_WORDS = dict.fromkeys(("true", "yes", "on", "y"), True)
_WORDS |= dict.fromkeys(("false", "no", "off", "n"), False)
_ALLOWED: dict[str, Sequence[Any]] = {
    **dict.fromkeys(("initialize", "threads", "fast_reduce", "recv_mprobe"), (True, False)),
    "finalize": (None, True, False),
    "thread_level": THREAD_LEVELS,
    "errors": ("exception", "default", "abort", "fatal"),
}


def read() -> None:
    """An option with a bad value gets its default, and a warning."""
    for name in *_ALLOWED, "irecv_bufsz":
        value = _parsed(os.environ.get(f"MPI4PY_RC_{name.upper()}", getattr(rc, name)))
        if not (value in _ALLOWED[name] if name in _ALLOWED else type(value) is int and value > 0):
            text = f"mpi4py.rc.{name}: unexpected value {value!r}"
            warnings.warn(text, RuntimeWarning, stacklevel=4)
            value = getattr(Rc, name)
        setattr(rc, name, value)
    for name in "PROTOCOL", "THRESHOLD":
        setattr(pickle, name, int(os.environ.get(f"MPI4PY_PICKLE_{name}", getattr(pickle, name))))


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return int(value) if value.isdecimal() else _WORDS.get(value.lower(), value.lower())
