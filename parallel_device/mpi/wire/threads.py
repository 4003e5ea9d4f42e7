"""Background threads, for the host and for workers."""

import threading
from collections.abc import Callable
from typing import Any


def spawn(fn: Callable[..., object], *args: Any) -> threading.Thread:
    """Run `fn` on a thread that never keeps the process from exiting."""
    thread = threading.Thread(target=fn, args=args, name="parallel-device mpi", daemon=True)
    thread.start()
    return thread
