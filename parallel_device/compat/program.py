"""`mpi4py_program`."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from typing import Any

from device_thread import checks
from device_thread.errors import FailedPreconditionError, InvalidArgumentError
from parallel_device.host.device import ParallelDevice


def mpi4py_program(
    script: str | os.PathLike[str], args: Sequence[str] = (), *, compare_output: bool = False
) -> Callable[[ParallelDevice], Any]:
    """Make a `main(device)` that runs an mpi4py program, with a process for each device.

    `main` raises a rank's exception, or `SystemExit` for an exit status other than 0.

    Args:
        script: a file, or the name of a module. It runs as `__main__` on every rank.
        args: the rest of its `sys.argv`.
        compare_output: `main` returns each rank's lines of standard output, and not `None`. So
            `explore` requires them to be the same on all schedules.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder, ParallelDevice(3) as device:
    ...     script = pathlib.Path(folder, "total.py")
    ...     _ = script.write_text(
    ...         "from mpi4py import MPI\\n"
    ...         "print(MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank))"
    ...     )
    ...     mpi4py_program(script)(device)
    3
    3
    3
    """
    if sys.platform == "win32":
        raise FailedPreconditionError("mpi4py programs need fork, which Windows lacks. Use WSL.")
    from parallel_device.compat.run import Run
    from parallel_device.compat.servers import Servers

    argv, servers = _checked_words(script, args), Servers()
    is_module = _is_module(argv[0])

    def main(device: ParallelDevice) -> dict[str, list[str]] | None:
        _require_local(device)
        run = Run(device, compare_output)
        run.perform(servers, argv, is_module)
        if not compare_output:
            return None
        return {f"output of rank {rank}": run.stdout.lines(rank) for rank in range(len(device))}

    main.__name__ = os.path.basename(argv[0])  # which a replay token knows its program by
    return main


def _checked_words(script: Any, args: Any) -> list[str]:
    words: list[Any] = [script, *args] if isinstance(args, list | tuple) else [None]
    if not all(isinstance(word, str | os.PathLike) for word in words):
        raise InvalidArgumentError(
            "script must be a path or a module's name, and args a list of strings, not "
            f"{checks.shown(script)} and {checks.shown(args)}"
        )
    return list(map(os.fspath, words))


def _is_module(script: str) -> bool:
    if os.path.isfile(script):
        return False
    if script == "mpi4py":
        raise InvalidArgumentError(
            "there is no need for the module mpi4py. Give the script itself."
        )
    top, *parts = script.split(".")
    is_name = not script.endswith(".py") and all(map(str.isidentifier, [top, *parts]))
    if is_name and (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)):
        return True
    raise InvalidArgumentError(
        f"there is no file or module {script!r}. Give file.py or package.module."
    )


def _require_local(device: Any) -> None:
    if not isinstance(device, ParallelDevice) or not device._backend.is_local:
        raise InvalidArgumentError(
            f"an mpi4py program runs on a ParallelDevice or a Simulator, not on "
            f"{type(device).__name__}. To run it on MPI, use mpiexec."
        )
    device._topology.require_all_to_run("an mpi4py program")
