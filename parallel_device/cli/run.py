"""Run a program on device threads, or on MPI processes."""

import argparse
import contextlib
import os
import threading

from parallel_device import InvalidArgumentError, ParallelDevice
from parallel_device.cli import backends, values
from parallel_device.cli.deadline import time_limit
from parallel_device.cli.failures import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `run`."""
    parser.add_argument(
        "--devices", type=values.devices, help=f"{values.DEVICE_FORMS} (default: one a core)"
    )
    backends.add_arguments(parser)
    parser.add_argument(
        "--timeout", type=values.seconds, metavar="SECONDS", help="limit the whole program"
    )
    parser.add_argument(
        "--trace",
        metavar="FILE",
        help="record a timeline: a page if FILE ends in .html, and else Chrome trace JSON",
    )


def perform(options: argparse.Namespace) -> None:
    """Load the program, and call it with an open device."""
    trace = _Trace(options.trace)
    with time_limit(options.timeout, before_exit=trace.finish):
        program, device = backends.load_and_open(options)
        try:
            # The device closes first, so that the trace shows how its last steps ended.
            with device:
                trace.start(device)
                program(device)
        except BaseException as error:
            trace.finish(error)
            raise
        trace.finish()


class _Trace:
    """`device.trace` for `--trace`. Either the host or the time limit's thread may finish it."""

    def __init__(self, path: str | None) -> None:
        # The program may change its directory as it loads.
        self._path = path and os.path.abspath(path)
        self._pid = os.getpid()
        self._lock = threading.Lock()  # guards the block, so that no exit cuts the writing short
        self._block = contextlib.ExitStack()

    def start(self, device: ParallelDevice) -> None:
        if self._path is not None:
            try:
                with self._lock:
                    self._block.enter_context(device.trace(self._path))
            except InvalidArgumentError as error:
                raise UsageError(f"argument --trace: {error}") from None

    def finish(self, error: BaseException | None = None) -> None:
        if os.getpid() == self._pid:  # a forked child leaves the file to its parent
            with self._lock:
                if error is None:
                    self._block.close()
                else:
                    self._block.__exit__(type(error), error, error.__traceback__)
