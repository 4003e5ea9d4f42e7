"""Devices as MPI processes, on this machine or on many. It needs the extra `mpi`."""

from importlib.util import find_spec as _find_spec

if _missing := [name for name in ("mpi4py", "cloudpickle", "tblib") if not _find_spec(name)]:
    raise ImportError(
        f"parallel_device.mpi needs {', '.join(_missing)}. In a clone of parallel-device, run: "
        'pip install ".[mpi]" mpich (leave out mpich if your site has its own MPI).'
    )

from parallel_device.mpi.host.device import MpiDevice

__all__ = ["MpiDevice"]
