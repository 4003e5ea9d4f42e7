"""A call whose arguments have been checked. It can be made at once, or started."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ._buffers import Block
from ._contexts import Context
from ._link import link
from ._loans import require_unlent
from ._status import Status
from ._wire import Post

Finish: TypeAlias = Callable[[Any, Status, str], Any]
"""From the last post's result it fills buffers and the status, and gives the call's value.

The string is the call's text, for errors.
"""


def _no_value(result: Any, status: Status, call: str) -> None:
    pass


@dataclass(slots=True)
class Plan:
    """`options` is what diagnoses show, and the members of a collective must agree on it."""

    options: str
    posts: list[Post]  # none for PROC_NULL, and then the result is `None`
    finish: Finish = _no_value
    sent: Sequence[Block] = ()
    filled: Sequence[Block] = ()
    status: Status | None = None  # the argument of a blocking call

    def perform(self, context: Context, name: str) -> Any:
        """Make the call `name`, and wait for it."""
        call = f"{name}({self.options})"
        require_unlent(self.sent, self.filled)
        result = link.ask("perform", context.number, self.posts, call=call) if self.posts else None
        return self.finish(result, self.status or Status(), call)
