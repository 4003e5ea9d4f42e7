"""The one primitive on which our threads block."""

import importlib
import math
import os
import threading
import time
from typing import TYPE_CHECKING

from device_thread.errors import InvalidArgumentError

# A blocked lock misses a Ctrl-C that lands on another thread or just before it blocks, and on
# Windows it misses all of them. So the main thread comes up this often to let Python run signal
# handlers. No wake-up of ours depends on it.
_SIGNAL_INTERVAL = 0.1

WOKEN_AT_ONCE = 16
"""Of many threads, so many are woken, and each wakes another. Thousands would fight for the GIL."""


class PythonGate:
    """What a gate does. `_gate.c` does the same, and is quicker when waits are short."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()  # held while the gate is shut
        self._lock.acquire()

    def open(self) -> None:
        """Let the waiter through once. Opening an open gate does nothing."""
        try:
            self._lock.release()
        except RuntimeError as error:
            if error.args != ("release unlocked lock",):  # a signal handler raised it
                raise

    def park(self) -> None:
        """Wait without limit, on a worker thread, and shut the gate again."""
        self._lock.acquire()

    def try_for(self, seconds: float) -> bool:
        """As `park`, but return False after `seconds`, or perhaps sooner after a signal."""
        return self._lock.acquire(True, min(max(0.0, seconds), threading.TIMEOUT_MAX))

    @staticmethod
    def step_aside() -> None:
        """The caller is about to block at no gate, so waiters need not spin for it to reach one."""


def _chosen() -> type[PythonGate]:
    """The native gate if it was compiled, unless the environment says which to use."""
    wanted = os.environ.get("PARALLEL_DEVICE_GATE", "")
    if wanted not in ("", "native", "python"):
        raise InvalidArgumentError(f"PARALLEL_DEVICE_GATE must be native or python, not {wanted!r}")
    if wanted == "python":
        return PythonGate
    try:
        native: type[PythonGate] = importlib.import_module("device_thread._gate").NativeGate
    except ImportError as error:
        if not wanted:
            return PythonGate
        error.add_note(
            "PARALLEL_DEVICE_GATE is native, but that gate was not compiled. Unset it, or "
            "install parallel-device again with a C compiler and Python's headers."
        )
        raise
    return native


if TYPE_CHECKING:
    _Chosen = PythonGate
else:
    _Chosen = _chosen()

KIND = "Python" if _Chosen is PythonGate else "native"


class Gate(_Chosen):
    """A wake-up call for one waiter. It is remembered if it comes before the wait.

    Unlike `threading.Event`, each operation is atomic, so Ctrl-C cannot cut it in half.
    """

    __slots__ = ()

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait on any thread, and shut the gate again. Return False if time ran out."""
        on_main = threading.get_ident() == threading.main_thread().ident
        longest = _SIGNAL_INTERVAL if on_main else math.inf
        deadline = time.monotonic() + seconds
        while not self.try_for(seconds if seconds < longest else longest):
            seconds = deadline - time.monotonic()
            if seconds <= 0:
                return False
        return True
