"""A rank's exception as plain data. The host has none of the script's classes."""

import builtins
import contextlib
import marshal
import traceback
from typing import Any

from ._wire import Place

_MAX_CHAIN = 16


def frames_of(error: BaseException) -> list[Place]:
    """Its traceback, outermost first."""
    walked = traceback.walk_tb(error.__traceback__)
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walked]


def record_of(error: BaseException, depth: int = 0) -> dict[str, Any]:
    """All that Python would print of `error`, and what it takes to make a built-in one again."""
    kind, is_deep = type(error), depth == _MAX_CHAIN
    base = next(each for each in kind.__mro__ if vars(builtins).get(each.__name__) is each)
    links = {"__cause__": error.__cause__}
    if not error.__suppress_context__:
        links["__context__"] = error.__context__
    members = error.exceptions if isinstance(error, BaseExceptionGroup) and not is_deep else ()
    record = {
        "name": (kind.__module__, kind.__qualname__),
        "base": base.__name__,
        "text": "<exception str() failed>",
        "arguments": None,
        "notes": list(map(str, getattr(error, "__notes__", ()))),
        "frames": frames_of(error),
        "members": [record_of(member, depth + 1) for member in members],
        "links": {
            name: record_of(other, depth + 1)
            for name, other in links.items()
            if other is not None and not is_deep
        },
    }
    with contextlib.suppress(Exception):
        record["text"] = str(error)
        if kind is base:  # `marshal` takes only plain values
            record["arguments"] = marshal.loads(marshal.dumps(error.__reduce__()[1]))
    return record
