"""The error classes, and the choice of the one error that explains a failure."""

import concurrent.futures
import re
import sys
import traceback
from collections.abc import Iterator
from enum import IntEnum
from typing import ClassVar

# All but tabs and line ends. Then the marks that reorder a line, and file names' undecodable bytes.
_CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """`text` with escapes for the characters that would steer a terminal."""
    return re.sub(_CONTROLS, lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """`printable`, for a name or the cell of a table, in which tabs and line ends would too."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


class StatusCode(IntEnum):
    """The canonical status codes that we use, numbered as in gRPC and TensorFlow."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    UNAVAILABLE = 14
    DATA_LOSS = 15


class ParallelDeviceError(Exception):
    """The base of every error that the library raises. `code` is its canonical status code."""

    code: ClassVar[StatusCode] = StatusCode.UNKNOWN

    def __str__(self) -> str:
        return printable(super().__str__())  # messages quote users' text


class InvalidArgumentError(ParallelDeviceError, ValueError):
    """An argument is wrong, whatever the other devices do."""

    code = StatusCode.INVALID_ARGUMENT


class FailedPreconditionError(ParallelDeviceError, RuntimeError):
    """The call is fine, but not here or not now: on a closed device, for example."""

    code = StatusCode.FAILED_PRECONDITION


class CancelledError(ParallelDeviceError, concurrent.futures.CancelledError):
    """The caller cancelled the work, and nothing else went wrong."""

    code = StatusCode.CANCELLED


class DeadlineExceededError(ParallelDeviceError, TimeoutError):
    """A timeout ran out."""

    code = StatusCode.DEADLINE_EXCEEDED


class MismatchError(ParallelDeviceError, ValueError):
    """Devices disagree on a call, on a message or on the form of their results."""

    code = StatusCode.INVALID_ARGUMENT


class DeadlockError(ParallelDeviceError, RuntimeError):
    """A device waits for something that can never happen."""

    code = StatusCode.ABORTED


class UnavailableError(ParallelDeviceError, RuntimeError):
    """A worker cannot be started or reached."""

    code = StatusCode.UNAVAILABLE


class DataLossError(ParallelDeviceError, OSError):
    """Data is damaged or gone."""

    code = StatusCode.DATA_LOSS


class ResourceExhaustedError(ParallelDeviceError, MemoryError):
    """A simulated device has run out of memory."""

    code = StatusCode.RESOURCE_EXHAUSTED


class Cancelled(BaseException):
    """Unwinds device code whose step has been stopped. Let it pass.

    It is no `Exception`, so `except Exception` cannot swallow it. The host never sees it.
    """


class Precedence(IntEnum):
    """How well an error explains a failure. Causes come first, and symptoms last."""

    INTERRUPT = 0
    OWN = 1
    UNAVAILABLE = 2
    MISMATCH = 3
    DEADLOCK = 4
    DEADLINE = 5
    AFTER_CANCELLED = 6
    CANCELLED = 7


_PRECEDENCE_BY_CLASS = {
    UnavailableError: Precedence.UNAVAILABLE,
    MismatchError: Precedence.MISMATCH,
    DeadlockError: Precedence.DEADLOCK,
    DeadlineExceededError: Precedence.DEADLINE,
    CancelledError: Precedence.CANCELLED,
    Cancelled: Precedence.CANCELLED,
}


def precedence(error: BaseException, *, after_cancelled: bool = False) -> Precedence:
    """Rank `error`. `after_cancelled` says that its device had received `Cancelled` before."""
    ranks = (rank for kind, rank in _PRECEDENCE_BY_CLASS.items() if isinstance(error, kind))
    rank = next(ranks, Precedence.OWN)
    return max(rank, Precedence.AFTER_CANCELLED) if after_cancelled else rank


def cancelled_error(what: str, reason: object) -> CancelledError:
    """Say that `what` was cancelled, and why if the canceller gave a reason."""
    if reason is None:
        return CancelledError(f"{what} was cancelled")
    if isinstance(reason, BaseException):
        error = CancelledError(f"{what} was cancelled because of {type(reason).__name__}")
        error.__cause__ = reason
        return error
    return CancelledError(f"{what} was cancelled: {reason}")


def chain(error: BaseException, *, contexts: bool = True) -> Iterator[BaseException]:
    """An error, and all that it holds or was raised from. `contexts` adds those being handled."""
    seen, left = set(), [error]
    while left:
        each = left.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            links = each.__cause__, (each.__context__ if contexts else None)
            left += (link for link in links if link is not None)
            left += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def print_unraisable(error: BaseException, where: str) -> None:
    """Show an error that has no caller to be raised in, as Python does for `__del__`."""
    if sys.stderr is not None:
        print(f"Exception {one_line(where)}:", file=sys.stderr)
        print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def brief(error: BaseException) -> str:
    """An error's class and the start of its message, without running its code."""
    text = error.args[0] if error.args else None
    if type(text) is not str or not text.strip():
        return type(error).__name__
    line = text.strip().splitlines()[0]
    return printable(f"{type(error).__name__}: {line if len(line) <= 60 else line[:57] + '...'}")
