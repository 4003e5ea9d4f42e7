"""Calling a function in a new interpreter, where no earlier run has left any state."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from parallel_device.cli import failures
from parallel_device.cli.failures import Status, UsageError

Result = TypeVar("Result")

_GRACE = 2.0  # seconds for a child to clean up after Ctrl-C


def call_afresh(function: Callable[[], Result]) -> Result:
    """The result of a picklable function. Wrong usage, exits and Ctrl-C are raised here."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(function, theirs))
    failures.flush_output()
    child.start()
    theirs.close()
    try:
        with ours:
            result: Result | BaseException = ours.recv()
        child.join()
    except EOFError:
        child.join()
        code = child.exitcode or 0
        how = f"signal {-code}" if code < 0 else f"status {code}"
        print(f"parallel-device: the program ended its process with {how}", file=sys.stderr)
        raise SystemExit(code if code > 0 else Status.FAILED) from None
    except KeyboardInterrupt:
        child.join(_GRACE)  # a terminal has interrupted the child too
        child.kill()
        raise
    if isinstance(result, BaseException):
        raise result
    return result


def _serve(function: Callable[[], object], parent: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        result = function()
    except (UsageError, SystemExit, KeyboardInterrupt) as error:
        result = error
    except BaseException as error:  # shown here, since neither it nor its frames may pickle
        failures.show(error)
        result = SystemExit(Status.FAILED)
    with contextlib.suppress(BrokenPipeError):  # Ctrl-C has reached the parent first
        parent.send(result)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
