"""How the command ends, and how it shows a failure."""

import contextlib
import sys
from enum import IntEnum

from parallel_device.runtime.failures import stacks


class Status(IntEnum):
    """The exit statuses."""

    OK = 0
    FAILED = 1
    USAGE = 2
    INTERRUPTED = 130
    CLOSED_PIPE = 141  # as for a command that SIGPIPE has ended


class UsageError(Exception):
    """The command line names something that cannot be run. Its message is all that is shown."""


def show(error: BaseException, *, internals: bool = False) -> None:
    """Print `error` with its traceback, after what the program has printed."""
    flush_output()
    print(stacks.error_text(error, internals=internals), file=sys.stderr, flush=True)


def flush_output() -> None:
    """Write out what the program has printed, so that it comes before a failure in a log."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it is missing or closed
        sys.stdout.flush()
