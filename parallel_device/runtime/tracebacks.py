"""Errors as users should see them: with their own frames and not ours."""

import contextlib
import importlib
from collections.abc import Iterator
from traceback import StackSummary, TracebackException

from parallel_device.runtime import sites


def text(error: BaseException, *, internals: bool = False) -> str:
    """`error` as Python would print it, but without our own frames unless `internals`."""
    reports = [TracebackException.from_exception(error)]  # a tree: it has already cut any cycle
    for each in () if internals else reports:
        each.stack = users_frames(each.stack)
        reports += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])
    return "".join(reports[0].format()).removesuffix("\n")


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


def chain(error: BaseException) -> Iterator[BaseException]:
    """An error, and all that it was raised from or holds."""
    seen, left = set(), [error]
    while left:
        each = left.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            left += (link for link in (each.__cause__, each.__context__) if link is not None)
            left += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
