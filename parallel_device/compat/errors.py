"""A rank's failures, as exceptions in the host."""

import builtins
import contextlib
from collections.abc import Sequence
from typing import Any, TypeVar

from parallel_device.compat.mpi4py._wire import Place
from parallel_device.runtime.failures.frames import Frame, traceback_of

E = TypeVar("E", bound=BaseException)


class RankExit(SystemExit):
    """A rank has called `Abort`, or has exited with a status other than 0."""

    __module__, __qualname__ = "builtins", "SystemExit"  # as tracebacks show it

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.code = status


def located(error: E, stack: Sequence[Place]) -> E:
    """`error`, with the traceback that it would have had in the rank."""
    frames = [Frame(file, name, name, line, line, {}) for file, line, name in stack]
    return error.with_traceback(traceback_of(frames))


def rebuilt(record: dict[str, Any]) -> BaseException:
    """The exception that a rank has described. Any but a built-in class has a stand-in."""
    error = _built_in(record) or _stand_in(record)
    for name, other in record["links"].items():
        setattr(error, name, rebuilt(other))
    if record["notes"]:
        error.__notes__ = record["notes"]
    return located(error, record["frames"])


def _built_in(record: dict[str, Any]) -> BaseException | None:
    if record["members"]:
        message = record["text"].rpartition(" (")[0]  # without its count
        return BaseExceptionGroup(message, list(map(rebuilt, record["members"])))
    with contextlib.suppress(TypeError):  # it has no arguments that could travel
        error: BaseException = getattr(builtins, record["base"])(*record["arguments"])
        if str(error) == record["text"]:
            return error
    return None


def _stand_in(record: dict[str, Any]) -> BaseException:
    """It has the name and the text of the original, and the same built-in base."""
    (module, name), text = record["name"], record["text"]
    base = getattr(builtins, record["base"])
    base = Exception if issubclass(base, BaseExceptionGroup | SyntaxError) else base
    members = {"__module__": module, "__qualname__": name, "__str__": lambda self: text}
    error: BaseException = base.__new__(type(name.rpartition(".")[2], (base,), members))
    error.args = (text,)
    return error
