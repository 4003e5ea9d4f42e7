"""What a rank imports as `mpi4py`. It passes each call to the rank's device.

A rank loads it under that name and without `parallel_device`, so all its imports are relative.
"""

import sys

__version__ = "4.1.0"  # whose API it follows
__all__ = ["MPI"]


class Rc:
    """mpi4py's options. `initialize`, `threads`, `thread_level` and `irecv_bufsz` have effect."""

    initialize = threads = fast_reduce = recv_mprobe = True
    thread_level = "multiple"
    finalize = None
    irecv_bufsz = 32768
    errors = "exception"

    def __init__(self, **options: object) -> None:
        self(**options)

    def __call__(self, **options: object) -> None:
        for name, value in options.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        if not hasattr(self, name):
            raise TypeError(f"object has no attribute {name!r}")
        super().__setattr__(name, value)


rc = sys.modules[f"{__name__}.rc"] = Rc()  # type: ignore[assignment]  # for `import mpi4py.rc`


def get_config() -> dict[str, str]:
    """How it was built, which it was not."""
    return {}


def __getattr__(name: str) -> object:
    if name in ("get_include", "profile"):
        from ._uncovered import refusing

        return refusing(f"mpi4py.{name}")
    raise AttributeError(f"module 'mpi4py' has no attribute {name!r}")
