"""How ranks agree on a new communicator."""

from typing import Any

from . import _movements
from ._contexts import Context
from ._link import link
from ._wire import SELF

_highest = SELF  # of the identities that this rank has seen. The link lets in one call at a time


def agree(old: Context, name: str, choice: Any = None, options: str = "") -> tuple[int, list[Any]]:
    """A collective on `old`, which gives an identity that no member has used, and all choices."""
    global _highest
    plan = _movements.allgather(old, (_highest, choice))
    plan.options = options
    used, choices = zip(*plan.perform(old, name), strict=True)
    _highest = max(used) + 1
    return _highest, list(choices)


def made(
    ranks: tuple[int, ...],
    identity: int,
    name: str,
    dims: list[int] | None = None,
    periods: list[int] | None = None,
) -> Context | None:
    """The new communicator, which the call `name` has made. `None` if this rank is not in it."""
    if link.job["rank"] not in ranks:
        return None
    context = Context(ranks, ranks.index(link.job["rank"]), identity, "", dims, periods or [])
    link.ask("join", context.number, identity, ranks, call=f"{name}()")
    return context
