"""From the function that plans a call, the methods of a communicator that make it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from . import _attached, _messages
from ._constants import ANY_SOURCE, ANY_TAG
from ._link import link
from ._matched import Message
from ._plans import Plan
from ._requests import Request, Started
from ._status import Status


def blocking(plan: Callable[..., Plan], name: str = "") -> Any:
    """The method that makes a call and waits for it."""
    name = name or plan.__name__

    @functools.wraps(plan)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        context = self._context
        return plan(context, *args, **kwargs).perform(context, name)

    return method


def starting(plan: Callable[..., Plan], name: str = "") -> Any:
    """The method that starts it, such as `Isend` for `Send`. It takes no status."""
    name = name or ("i" if plan.__name__.islower() else "I") + plan.__name__.lower()

    parameters = dict(inspect.signature(plan).parameters)
    parameters.pop("status", None)

    def method(self: Any, *args: Any, **kwargs: Any) -> Request:
        if "status" in kwargs or len(args) >= len(parameters):
            raise TypeError(f"{name}() takes only {', '.join(list(parameters)[1:]) or 'self'}")
        context = self._context
        return Request._of(Started(plan(context, *args, **kwargs), context.number, name))

    method.__name__ = name
    vars(method)["__signature__"] = inspect.Signature(list(parameters.values()))
    return method


def both(plan: Callable[..., Plan]) -> tuple[Any, Any]:
    """The blocking method, and the one that starts the same call."""
    return blocking(plan), starting(plan)


def buffered(plan: Callable[..., Plan], name: str) -> tuple[Any, Any]:
    """`Bsend` and `Ibsend`, or their like for objects. Neither ever waits for the receiver."""

    @functools.wraps(plan)
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        context = self._context
        planned = plan(context, *args, **kwargs)
        for _, data, _ in planned.posts:
            _attached.require_room(len(data.raw()))
        for number in Started(planned, context.number, name).open:
            link.ask("detach", number, True)

    @functools.wraps(plan)
    def started(self: Any, *args: Any, **kwargs: Any) -> Request:
        method(self, *args, **kwargs)
        return Request._of(Started(Plan("", []), None, name))

    return method, started


def probing(name: str, block: bool, takes: bool = False) -> Any:
    """A probe. A matched one `takes` the message that it finds."""

    def method(
        self: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool | Message | None:
        found = _messages.probe(self._context, source, tag, status, name, block)
        if not takes or found is None:
            return None if takes else found is not None
        return Message._of(_messages.take(self._context, found, name))

    return method
