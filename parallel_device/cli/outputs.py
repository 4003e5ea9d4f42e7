"""Where the command writes: files that must not replace another, and pipes that may close."""

import argparse
import contextlib
import os
import select
import shlex
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from parallel_device.cli import programs
from parallel_device.cli.failures import Status, UsageError

_OUTPUT_FLAGS = "trace", "junit", "output"
_STREAMS = "standard input", "standard output", "standard error"


def refuse_overwriting(options: argparse.Namespace) -> None:
    """Raise `UsageError` if an output flag names a file that the command has another use for."""
    for flag in _OUTPUT_FLAGS:
        path = getattr(options, flag, None)
        if path and (use := _other_use(path, vars(options))):
            raise UsageError(
                f"argument --{flag}: {path} is {use}, and would be overwritten. Name another file."
            )


def _other_use(path: str, options: dict[str, Any]) -> str | None:
    if os.path.exists(path) and not os.path.isfile(path):
        return None  # such as a terminal, a pipe or /dev/null
    for use, file in _files(options):
        if _is_same(path, file):
            return use
    if not path.startswith("/dev/"):  # which asks for the stream itself
        for descriptor, stream in enumerate(_STREAMS):
            if _is_same(path, descriptor):
                return f"the command's {stream}"
    # What the program imports is not known until it has run.
    is_source = os.path.isfile(path) and os.path.realpath(path).endswith(".py")
    return "Python source" if is_source else None


def _files(options: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """All that the command line may name as a file, each with what it is."""
    if "program" in options:
        yield "the program", programs.file_of(options["program"])
    for name, use in ("cluster", "the cluster file"), ("log", "the log"):
        if options.get(name):
            yield use, options[name]
    launcher = []
    with contextlib.suppress(ValueError):  # `MpiDevice` says what is wrong with it
        launcher = shlex.split(options.get("launcher") or "")
    for use, words in (
        ("among the program's arguments", options.get("arguments", ())),
        ("a part of the launcher", launcher),
    ):
        for word in words:
            yield from ((use, word), (use, word.partition("=")[2]))


def _is_same(path: str, other: str | int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.stat(other))
    except OSError:  # one of them has yet to be written
        return isinstance(other, str) and os.path.realpath(path) == os.path.realpath(other)


@contextlib.contextmanager
def json_output() -> Iterator[TextIO]:
    """The only way left to standard output. All else goes to stderr until the process ends.

    It moves the descriptor for good, to catch compiled code, child processes and exit handlers.
    """
    sys.stdout.flush()
    descriptor = os.dup(1)
    os.dup2(2, 1)
    with (
        open(descriptor, "w", encoding="utf-8") as output,
        ending_at_a_closed_pipe(output),
    ):
        yield output


@contextlib.contextmanager
def ending_at_a_closed_pipe(*streams: TextIO) -> Iterator[None]:
    """Exit without a word once nobody reads one of `streams`, or else the standard ones.

    They are flushed as the block ends. Another failure of the block goes before that exit.
    """
    streams = streams or (sys.stdout, sys.stderr)
    try:
        yield
    except BrokenPipeError:
        if not any(map(_has_no_reader, streams)):
            raise  # a pipe or a socket of the program's own
        is_cut_short = True
    else:
        is_cut_short = not all(map(_flushes, streams))
    finally:
        for stream in filter(_has_no_reader, streams):
            # What is left in its buffer would fail again, and aloud, when Python exits.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
    if is_cut_short:
        raise SystemExit(Status.CLOSED_PIPE)


def _flushes(stream: TextIO) -> bool:
    try:
        stream.flush()
    except (AttributeError, OSError, ValueError) as error:  # it may also be missing, full or closed
        return not isinstance(error, BrokenPipeError)
    return True


def _has_no_reader(stream: TextIO) -> bool:
    if sys.platform == "win32":  # which cannot poll a pipe
        return not _flushes(stream)
    poller = select.poll()
    with contextlib.suppress(OSError, TypeError, ValueError):  # it has no descriptor
        poller.register(stream, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))
