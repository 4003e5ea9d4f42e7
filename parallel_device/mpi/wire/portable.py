"""Errors, lines and calls in forms that can cross to another process."""

import contextlib
import traceback
from collections import deque
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, cast

import numpy as np

from device_thread import checks
from parallel_device.mpi.wire.packing import Packed, pack, unpack
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.frames import Frame, site_at, traceback_of
from parallel_device.runtime.failures.records import RECENT_CALLS, CallRecord, MemberRecord
from parallel_device.runtime.failures.stacks import Site
from parallel_device.runtime.step import Member

_MAX_CHAIN = 16


def site(place: Site | None) -> Site | None:
    """A site that pickles."""
    plain = stacks.place(place)
    return plain and site_at(*plain)


class RemoteCall(CallRecord):
    """A worker's call, in a form that pickles."""

    def __init__(self, call: CallRecord) -> None:
        super().__init__(call.rank, call.name, site(call.site))
        self._text = str(call)
        self.started, self.awaits = call.started, call.awaits and RemoteCall(call.awaits)

    def __str__(self) -> str:
        return self._text


def outline(send: CallRecord) -> tuple[Any, ...]:
    """A `send` as plain data. Every message has one, so it is much cheaper than a `RemoteCall`."""
    place, over = send.site, send.over
    if over is not None and type(over) is not str:
        over = np.asarray(over).tolist()
    return stacks.place(place), send.options, over


def from_outline(rank: int, outlined: tuple[Any, ...]) -> CallRecord:
    """The inverse of `outline`."""
    place, options, over = outlined
    send = CallRecord(rank, "send", place and site_at(*place))
    send.options, send.over = options, over
    return send


@dataclass
class ErrorRecord:
    """An exception with its traceback and causes, whether or not it can be pickled."""

    whole: Packed | None
    kind: Packed | None
    name: tuple[str, str]
    text: str
    arguments: Packed | None
    attributes: dict[str, Packed | None]
    frames: list[Frame]  # flat, since a traceback may be deeper than recursion can go
    cause: "ErrorRecord | None"
    context: "ErrorRecord | None"
    suppress_context: bool
    group: "tuple[str, list[ErrorRecord]] | None"  # an exception group's message and members

    @classmethod
    def of(cls, error: BaseException, depth: int = 0) -> "ErrorRecord":
        """On the worker."""
        cause, context = (
            cls.of(link, depth + 1) if link is not None and depth < _MAX_CHAIN else None
            for link in (error.__cause__, None if error.__suppress_context__ else error.__context__)
        )
        kind, group = type(error), None
        if isinstance(error, BaseExceptionGroup) and depth < _MAX_CHAIN:
            group = error.message, [cls.of(member, depth + 1) for member in error.exceptions]
        return cls(
            _try_pack(error),
            _try_pack(kind),
            (kind.__module__, kind.__qualname__),
            _text(error),
            _try_pack(error.args),
            {name: _try_pack(value) for name, value in vars(error).items()},
            _frames(error.__traceback__),
            cause,
            context,
            error.__suppress_context__,
            group,
        )

    def rebuild(self) -> BaseException:
        """On the host: the same class and message, and as many attributes as could travel."""
        error = self._regrouped() or self._unpickled() or self._assembled() or self._stand_in()
        error = error[0]
        for name, value in (
            ("__cause__", self.cause and self.cause.rebuild()),
            ("__context__", self.context and self.context.rebuild()),
            ("__suppress_context__", self.suppress_context),
            ("__traceback__", traceback_of(self.frames)),
        ):
            getattr(BaseException, name).__set__(error, value)  # even if its class is frozen
        return cast(BaseException, error)

    # Each gives the error in a list, because an exception may be false.

    def _regrouped(self) -> Any:
        """A group, whose members would lose their tracebacks in a pickle."""
        if self.group is None:
            return None
        arguments = self.group[0], [member.rebuild() for member in self.group[1]]
        try:
            error = BaseExceptionGroup.__new__(unpack(cast(Packed, self.kind)), *arguments)
        except Exception:
            error = BaseExceptionGroup(*arguments)
        self._restore_attributes(error)
        return [error]

    def _unpickled(self) -> Any:
        with contextlib.suppress(Exception):
            error = unpack(cast(Packed, self.whole))
            if _text(error) == self.text:  # an `__init__` may have formatted its message twice
                return [error]
        return None

    def _assembled(self) -> Any:
        """An instance made without `__init__`."""
        with contextlib.suppress(Exception):
            kind = unpack(cast(Packed, self.kind))
            error = kind.__new__(kind)
            arguments = (self.text,)
            with contextlib.suppress(Exception):
                arguments = unpack(cast(Packed, self.arguments))
            cast(Any, BaseException.args).__set__(error, arguments)
            self._restore_attributes(error)
            str(error)  # it may need an attribute that could not travel
            return [error]
        return None

    def _stand_in(self) -> Any:
        module, name = self.name
        error = type(name, (Exception,), {"__module__": module})(self.text)
        self._restore_attributes(error)
        return [error]

    def _restore_attributes(self, error: BaseException) -> None:
        for name, packed in self.attributes.items():
            with contextlib.suppress(Exception):
                vars(error)[name] = unpack(cast(Packed, packed))


@dataclass
class Failure:
    """How a worker's member has fared, in a step that has stopped."""

    error: ErrorRecord | None = None
    precedence: int = 0
    caught: bool = False
    cancelled_in: RemoteCall | None = None
    recent: list[RemoteCall] = field(default_factory=list)
    step_errors: list[BaseException] = field(default_factory=list)  # ours, of no one device
    agreed: dict[int, int] = field(default_factory=dict)  # as in a `Report`

    @classmethod
    def of(cls, member: Member, agreed: dict[int, int]) -> "Failure":
        """On the worker."""
        error = None if member.error is None else ErrorRecord.of(member.error)
        cancelled_in = RemoteCall(member.cancelled_in) if member.cancelled_in else None
        recent = list(map(RemoteCall, member.recent))
        errors = [error for _, error in member.step.errors]
        return cls(error, member.precedence, member.caught, cancelled_in, recent, errors, agreed)

    def apply(self, member: Member) -> None:
        """On the host, make `member` say the same, and stop its step."""
        record = MemberRecord(member.rank)
        record.error = self.error.rebuild() if self.error else None
        record.precedence, record.cancelled_in = self.precedence, self.cancelled_in
        record.recent = deque(self.recent, RECENT_CALLS)
        for error in self.step_errors:
            member.step.stop(error)
        member.fail_as(record)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return checks.shown(error)


def _frames(head: TracebackType | None) -> list[Frame]:
    return [Frame.of(frame, line) for frame, line in traceback.walk_tb(head)]


def _try_pack(value: Any) -> Packed | None:
    try:
        return pack(value)
    except Exception:
        return None
