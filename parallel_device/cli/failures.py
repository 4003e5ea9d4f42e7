"""How the command ends, and how it shows a failure."""

import contextlib
import sys
from collections.abc import Iterator
from enum import IntEnum

from device_thread.errors import printable
from parallel_device.compat.errors import RankExit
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


@contextlib.contextmanager
def telling_of_exits() -> Iterator[None]:
    """Python ends a `SystemExit` without a word, but that of an mpi4py program has some."""
    try:
        yield
    except RankExit as exit:
        if exit.__cause__ is not None:
            show(exit.__cause__)
        flush_output()
        print(printable(f"parallel-device: {exit}"), file=sys.stderr)
        raise SystemExit(exit.code) from None


def show_warning(message: Warning | str, *where: object) -> None:
    """A `warnings.showwarning` for a host that runs none of the user's code."""
    print(printable(f"parallel-device: warning: {message}"), file=sys.stderr)


def flush_output() -> None:
    """Write out what the program has printed, so that it comes before a failure in a log."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it is missing or closed
        sys.stdout.flush()
