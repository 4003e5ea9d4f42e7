"""The one primitive on which our threads block."""

import math
import threading
import time

# A blocked lock misses a Ctrl-C that lands on another thread or just before it blocks, and on
# Windows it misses all of them. So the main thread comes up this often to let Python run signal
# handlers. No wake-up of ours depends on it.
_SIGNAL_INTERVAL = 0.1


class Gate:
    """A wake-up call for one waiter. It is remembered if it comes before the wait.

    Unlike `threading.Event`, each operation is atomic, so Ctrl-C cannot cut it in half.
    """

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()  # held while the gate is shut
        self._lock.acquire()

    def open(self) -> None:
        """Let the waiter through once. Opening an open gate does nothing."""
        try:  # noqa: SIM105 (contextlib.suppress would cost more than the call)
            self._lock.release()
        except RuntimeError:
            pass

    def park(self) -> None:
        """Wait without limit, on a worker thread, and shut the gate again."""
        self._lock.acquire()

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait on any thread, and shut the gate again. Return False if time ran out."""
        on_main = threading.get_ident() == threading.main_thread().ident
        longest = _SIGNAL_INTERVAL if on_main else threading.TIMEOUT_MAX
        deadline = time.monotonic() + seconds
        while not self._lock.acquire(True, max(0.0, min(seconds, longest))):
            seconds = deadline - time.monotonic()
            if seconds <= 0:
                return False
        return True
