"""The limit on the threads of BLAS and OpenMP, which would compete with the devices for cores.

Some libraries have one limit for the process, which is held while any device asks for one. Others
have one for each thread. That is set on the devices' own threads, and so ends with them.
"""

import ctypes
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from threadpoolctl import ThreadpoolController

from parallel_device.runtime.failures import stacks

VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"

Setter = Callable[[int], object]


class _Libraries:
    """Those that are loaded now. Immutable."""

    def __init__(self) -> None:
        self.modules = len(sys.modules)  # a new library comes with a new module
        self.controller = ThreadpoolController()
        self.process_wide: dict[str, Any] = {}  # by file
        self.per_thread: dict[str, Setter] = {}  # by file, in the order in which they are set
        if hasattr(torch := sys.modules.get("torch._C"), "get_num_threads"):
            self.per_thread["torch"] = partial(_limit_torch, torch)
        for library in self.controller.lib_controllers:
            is_openmp = library.user_api == "openmp" and library.prefix != "vcomp"
            if is_openmp or library.internal_api == "mkl":
                self.per_thread[library.filepath] = library.set_num_threads
            elif not _follows_openmp(library):
                self.process_wide[library.filepath] = library


def _follows_openmp(library: Any) -> bool:
    return bool(library.internal_api == "openblas" and library.threading_layer == "openmp")


def _limit_torch(torch: Any, threads: int) -> None:
    # `torch.set_num_threads` would also reach the host, and every thread that starts later.
    torch.get_num_threads()  # a thread's first call sets torch's own count, over any of ours
    compiled = ctypes.CDLL(torch.__file__)  # which leads to the OpenMP and the MKL that torch uses
    for name in "omp_set_num_threads", "MKL_Set_Num_Threads_Local":
        if hasattr(compiled, name):
            getattr(compiled, name)(threads)


class _Limit:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards every field below, and the libraries' limits
        self._requests: dict[object, int] = {}
        self._original: dict[str, tuple[Any, int]] = {}  # by file, each library that we have set
        self._libraries: _Libraries | None = None

    def request(self, owner: object, threads: int) -> None:
        """Hold the process's limits to at most `threads` until `release(owner)`."""
        libraries = self._loaded()
        with self._lock:
            self._requests[owner] = threads
            stubborn = self._apply(libraries, libraries.process_wide)
        if stubborn:
            warnings.warn(
                f"could not apply blas_threads={threads} to {', '.join(stubborn)}, so devices may "
                "compete for cores. Another thread may be inside threadpool_limits. Limit it with "
                "an environment variable such as OPENBLAS_NUM_THREADS, and pass blas_threads=None.",
                RuntimeWarning,
                stacklevel=stacks.warning_level(),
            )

    def release(self, owner: object) -> None:
        """Withdraw a request, if it still stands. The last one restores the original limits."""
        with self._lock:
            if self._requests.pop(owner, None) is not None and self._libraries is not None:
                self._apply(self._libraries, self._original)

    def follow_imports(self) -> dict[str, Setter]:
        """Limit the libraries that are new, and return all that each thread must limit itself."""
        libraries = self._loaded()
        with self._lock:
            if self._requests and (new := libraries.process_wide.keys() - self._original.keys()):
                self._apply(libraries, new)
        return libraries.per_thread

    def after_fork(self) -> None:
        """In a child, the parent's devices are gone, and its lock may be held for ever."""
        self._lock = threading.Lock()
        self._requests.clear()

    def _loaded(self) -> _Libraries:
        libraries = self._libraries
        if libraries is None or libraries.modules != len(sys.modules):
            libraries = _Libraries()  # it takes milliseconds, and may warn
            with self._lock:
                self._libraries = libraries
        return libraries

    def _apply(self, libraries: _Libraries, files: Iterable[str]) -> list[str]:
        """Set the limit that the requests add up to, and name the libraries that ignore it."""
        limit, stubborn = min(self._requests.values(), default=None), []
        for file in files:
            if file not in self._original:
                library = libraries.process_wide[file]
                self._original[file] = library, library.num_threads
            library, original = self._original[file]
            library.set_num_threads(limit or original)
            if limit and library.num_threads > limit:
                stubborn.append(library.internal_api)
        # threadpoolctl ignores every thread but the first that set a limit, until that thread
        # leaves a `with` block. This one, over no library, lets any thread make the next change.
        with libraries.controller.select(user_api=[]).limit(limits=None):
            pass
        if limit is None:
            self._original.clear()
        return stubborn


def limit_this_thread(setters: Iterable[Setter], threads: int) -> None:
    """Apply `threads` to libraries from `follow_imports`."""
    for set_threads in setters:
        set_threads(threads)


def limit_later_imports(threads: int) -> None:
    """In a process that is ours alone, have each library limit itself as it is loaded."""
    os.environ.update(dict.fromkeys(VARIABLES, str(threads)))


limit = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=limit.after_fork)
