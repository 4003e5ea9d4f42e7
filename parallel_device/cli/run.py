"""Run a program on device threads."""

import argparse

from parallel_device import InvalidArgumentError, ParallelDevice
from parallel_device.cli import programs, values
from parallel_device.cli.deadline import time_limit
from parallel_device.cli.failures import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `run`."""
    parser.add_argument(
        "--devices", type=values.devices, help=f"{values.DEVICE_FORMS} (default: one a core)"
    )
    parser.add_argument(
        "--timeout", type=values.seconds, metavar="SECONDS", help="limit the whole program"
    )


def perform(options: argparse.Namespace) -> None:
    """Load the program, and call it with an open device."""
    with time_limit(options.timeout):
        # Loading comes first, so that the BLAS limit covers the libraries that it imports.
        program = programs.load(options.program, options.arguments)
        try:
            device = ParallelDevice(options.devices)
        except InvalidArgumentError as error:
            raise UsageError(f"argument --devices: {error}") from None
        with device:
            program(device)
