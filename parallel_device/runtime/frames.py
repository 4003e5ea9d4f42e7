"""Reading the frames of threads that are running.

Python 3.11 may collect garbage in the middle of such a read. A finalizer can then let the other
thread run on, and the read deadlocks or follows a pointer to a frame that is gone.
"""

import gc
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import TypeVar, cast

T = TypeVar("T")


def innermost() -> dict[int, FrameType]:
    """The frame that each thread is in, by the thread's id."""
    # The result leads back to this frame, so a variable for it would make a cycle.
    return _without_collection(sys._current_frames)


def walk(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    """`frame` and then its callers, each with its line."""
    while frame is not None:
        yield frame, frame.f_lineno or 0
        frame = _without_collection(partial(getattr, frame, "f_back"))


def _without_collection(read: Callable[[], T]) -> T:
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return read()
    try:
        # One call into C, as `read` is C too, so that no other thread finds the collector off.
        return cast(T, list(map(operator.call, (gc.disable, read, gc.enable)))[1])
    except BaseException:
        gc.enable()
        raise
