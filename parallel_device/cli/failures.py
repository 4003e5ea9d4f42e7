"""How the command ends, and how it shows a failure."""

import contextlib
import importlib
import sys
from enum import IntEnum
from traceback import StackSummary, TracebackException

from parallel_device.runtime import sites


class Status(IntEnum):
    """The exit statuses."""

    FINE = 0
    FAILED = 1
    USAGE = 2
    INTERRUPTED = 130


class UsageError(Exception):
    """The command line names something that cannot be run. Its message is all that is shown."""


def show(error: BaseException, *, internals: bool = False) -> None:
    """Print the `text` of `error`, after what the program has printed."""
    flush_output()
    print(text(error, internals=internals), file=sys.stderr, flush=True)


def text(error: BaseException, *, internals: bool = False) -> str:
    """`error` as Python would print it, but without our own frames unless `internals`."""
    report = TracebackException.from_exception(error)
    if not internals:
        _keep_users_frames(report)
    return "".join(report.format()).removesuffix("\n")


def flush_output() -> None:
    """Write out what the program has printed, so that it comes before a failure in a log."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it is missing or closed
        sys.stdout.flush()


def users_frames(stack: StackSummary) -> StackSummary:
    """`stack` without our frames, nor those of the standard library that we call users through."""
    return StackSummary.from_list(
        [
            frame
            for frame in stack
            if not sites.is_ours(frame.filename)
            and not frame.filename.startswith("<frozen importlib")
            and frame.filename not in (importlib.__file__, contextlib.__file__)
        ]
    )


def _keep_users_frames(report: TracebackException) -> None:
    reports = [report]  # a tree: `TracebackException` has already cut any cycle
    for each in reports:
        each.stack = users_frames(each.stack)
        reports += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])
