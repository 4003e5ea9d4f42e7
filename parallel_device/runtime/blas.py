"""The process-wide limit on BLAS threads, held for as long as any device asks for one."""

import os
import threading
import warnings
from typing import Any

from threadpoolctl import ThreadpoolController

from parallel_device.runtime.failures import stacks


class _Limit:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards every field below, and the libraries' limits
        self._requests: dict[object, int] = {}
        self._original: dict[str, int] = {}  # by library file, from before we first limited it
        self._controller: Any = None
        self._warned = False

    def request(self, owner: object, threads: int) -> None:
        """Hold BLAS to at most `threads` threads until `release(owner)`."""
        controller = ThreadpoolController().select(user_api="blas")  # finds newly loaded ones
        with self._lock:
            self._requests[owner] = threads
            self._controller = controller
            applied = self._apply()
            warn, self._warned = not applied and not self._warned, self._warned or not applied
        if warn:
            warnings.warn(
                f"could not apply blas_threads={threads}, so devices may compete for cores. "
                "Another thread may be inside threadpool_limits, or this BLAS cannot be "
                "controlled. Limit it with an environment variable such as OPENBLAS_NUM_THREADS, "
                "and pass blas_threads=None.",
                RuntimeWarning,
                stacklevel=stacks.warning_level(),
            )

    def release(self, owner: object) -> None:
        """Withdraw a request, if it still stands. The last one restores the original limits."""
        with self._lock:
            if self._requests.pop(owner, None) is not None:
                self._apply()

    def apply_to_this_thread(self) -> None:
        """Limit the libraries that keep a limit for each thread."""
        with self._lock:
            for library in self._controller.lib_controllers if self._requests else ():
                if library.internal_api == "mkl" or _layer(library) == "openmp":
                    library.set_num_threads(min(self._requests.values()))

    def after_fork(self) -> None:
        """In a child, the parent's devices are gone, and its lock may be held for ever."""
        self._lock = threading.Lock()
        self._requests.clear()

    def _apply(self) -> bool:
        """Set the limit that the requests add up to, and return whether it took."""
        limit = min(self._requests.values(), default=None)
        libraries = self._controller.lib_controllers
        for library in libraries:
            original = self._original.setdefault(library.filepath, library.num_threads)
            library.set_num_threads(original if limit is None else limit)
        # threadpoolctl ignores every thread but the first that set a limit, until that thread
        # leaves a `with` block. This empty one lets any thread make the next change.
        with self._controller.limit(limits=None):
            pass
        if limit is None:
            self._original.clear()
            return True
        return bool(libraries) and all(library.num_threads <= limit for library in libraries)


def _layer(library: Any) -> str | None:
    return getattr(library, "threading_layer", None)


limit = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=limit.after_fork)
