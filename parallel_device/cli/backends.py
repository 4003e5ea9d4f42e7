"""Choosing what `run` runs on: threads, or MPI processes."""

import argparse
import shlex

from parallel_device import InvalidArgumentError, ParallelDevice
from parallel_device.cli import programs, values
from parallel_device.cli.failures import UsageError
from parallel_device.cli.programs import Program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare `--backend` and the options that go with it."""
    parser.add_argument(
        "--backend",
        choices=_BACKENDS,
        default="threads",
        help="what a device is (default: threads)",
    )
    parser.add_argument(
        "--hosts",
        type=values.hosts,
        metavar="A,B",
        help="for mpi, the machines to run on (default: this one)",
    )
    parser.add_argument(
        "--launcher",
        metavar="COMMAND",
        help='for mpi, what starts the job, such as "srun --mpi=pmi2 -n {n}" (default: mpiexec)',
    )
    parser.add_argument(
        "--address",
        help="for mpi, where workers reach this machine (default: its address towards them)",
    )


def load_and_open(options: argparse.Namespace) -> tuple[Program, ParallelDevice]:
    """The program, and the device to call it with."""
    return _BACKENDS[options.backend](options)


def _on_threads(options: argparse.Namespace) -> tuple[Program, ParallelDevice]:
    for name in "hosts", "launcher", "address":
        if getattr(options, name) is not None:
            raise UsageError(f"argument --{name}: it is for MPI. Add --backend mpi.")
    program = programs.load(options)
    try:
        return program, ParallelDevice(options.devices)
    except InvalidArgumentError as error:
        raise UsageError(f"argument --devices: {error}") from None


def _on_mpi(options: argparse.Namespace) -> tuple[Program, ParallelDevice]:
    if options.mpi4py:
        raise UsageError(
            "argument --backend: --mpi4py runs its ranks on this machine, without MPI. Leave out "
            f"--backend mpi, or use MPI itself: mpiexec python {shlex.quote(options.program)}"
        )
    try:
        from parallel_device.mpi import MpiDevice
    except ImportError as error:
        raise UsageError(f"argument --backend: {error}") from None
    from cloudpickle import register_pickle_by_value

    # The program's functions travel as a script's do. Were workers to import it, each would run
    # its top level again, without its arguments, and miss what `main` has set in its globals.
    program = programs.load(options, register_pickle_by_value)
    try:
        return program, MpiDevice(
            options.devices, hosts=options.hosts, launcher=options.launcher, address=options.address
        )
    except InvalidArgumentError as error:  # it names the argument
        raise UsageError(str(error)) from None


_BACKENDS = {"threads": _on_threads, "mpi": _on_mpi}
