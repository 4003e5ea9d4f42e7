"""Devices as MPI processes, on this machine or on many. It needs the extra `mpi`."""

import sys as _sys
from importlib.util import find_spec as _find_spec

if _sys.platform == "win32":
    raise ImportError(
        "parallel_device.mpi does not work on Windows, since it needs Unix sockets and signals. "
        "Use threads (ParallelDevice), or run it under WSL."
    )
if _missing := [name for name in ("mpi4py", "cloudpickle") if not _find_spec(name)]:
    raise ImportError(
        f"parallel_device.mpi needs {', '.join(_missing)}. In a clone of parallel-device, run: "
        'pip install ".[mpi]" mpich (leave out mpich if your site has its own MPI).'
    )

from parallel_device.mpi.host.device import MpiDevice

__all__ = ["MpiDevice"]
