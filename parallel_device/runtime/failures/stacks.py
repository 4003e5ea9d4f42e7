"""Places in the user's code, as opposed to ours: lines, stacks and tracebacks."""

import contextlib
import gc
import importlib
import operator
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from traceback import StackSummary, TracebackException
from types import CodeType, FrameType
from typing import TypeAlias, TypeVar, cast

import numpy as np

import device_thread.thread
from device_thread.errors import one_line, printable
from parallel_device.runtime.failures import notebook

T = TypeVar("T")
Site: TypeAlias = tuple[CodeType, int]
"""A function and a line. It keeps no frame alive, and so no data."""
Place: TypeAlias = tuple[str, int, str] | None
"""A file, a line and a function's name."""
Stack: TypeAlias = tuple[Site, ...]
"""Outermost first."""

_GROUND = os.path.dirname(device_thread.__file__) + os.sep
# Below these on a worker's stack, nothing is the user's.
_BOTTOM = (str(Path(__file__).parents[1] / "step.py"), device_thread.thread.__file__)
_OURS = (str(Path(__file__).parents[2]) + os.sep, _GROUND)
_INSTALLED = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(np.__path__[0]) + os.sep)
_MAX_FRAMES = 12  # of one stack
_MAX_STACKS = 4  # on one error; past those, each place gets a line
_MAX_PLACES = 12
_MOST_KNOWN_PLACES = 4096

# Each use is atomic. An entry keeps its code alive, so that no other can get the same id.
_places: dict[tuple[int, int], tuple[Place, CodeType]] = {}

stand_ins: dict[int | None, Callable[[], Stack]] = {}
"""By thread, how to get the stack of the process that it stands for. Each use is atomic."""


def is_ours(filename: str) -> bool:
    """Whether a source file belongs to the library."""
    return filename.startswith(_OURS)


def is_installed(filename: str) -> bool:
    """Whether a source file belongs to the standard library or to an installed package."""
    return filename.startswith(_INSTALLED)


def caller(skip: int = 1) -> Site | None:
    """The user's line that led here, from `skip` frames up. `None` if this thread has none."""
    frame: FrameType | None = sys._getframe(skip + 1)
    while frame is not None:
        code = frame.f_code
        if not code.co_filename.startswith(_OURS):
            return code, frame.f_lineno
        if code.co_filename in _BOTTOM:
            break
        frame = frame.f_back
    return None


def calling_place(skip: int = 1) -> Place:
    """As `place(caller(skip))`, but quicker for an instruction that has been here before."""
    frame = sys._getframe(skip + 1)
    key = id(frame.f_code), frame.f_lasti
    if known := _places.get(key):
        return known[0]
    found = place(caller(skip + 1))
    if not is_ours(frame.f_code.co_filename):
        if len(_places) >= _MOST_KNOWN_PLACES:
            _places.clear()
        _places[key] = found, frame.f_code
    return found


def warning_level() -> int:
    """The `stacklevel` at which a warning from the calling function blames the user's line."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, file in enumerate(files, 1) if not is_ours(file)), 1)


def of_threads(idents: Iterable[int | None]) -> list[Stack]:
    """The user's part of the stack of each of these worker threads, right now."""
    running = innermost()
    # Our own entry leads back to this frame, and would make a cycle with its variable.
    running[threading.get_ident()] = sys._getframe(1)
    return [
        ask() if (ask := stand_ins.get(ident)) else _of_worker(running.get(ident or 0))
        for ident in idents
    ]


def by_thread_name(idents: Mapping[str, int | None] | None = None) -> list[str]:
    """`notes` on where these threads are, or else all worker threads."""
    threads = (
        [(t.name, t.ident) for t in threading.enumerate()] if idents is None else idents.items()
    )
    found = of_threads(ident for _, ident in threads)
    return notes(zip((name for name, _ in threads), found, strict=True), _few)


def notes(stacks: Iterable[tuple[T, Stack]], listing: Callable[[list[T]], str]) -> list[str]:
    """Notes for an error that say who is where. Those with the same stack share one."""
    alike: dict[Stack, list[T]] = {}
    for who, stack in stacks:
        if stack:
            alike.setdefault(stack, []).append(who)
    texts = [
        f"Stack of {listing(alike[stack])} (most recent call last):\n{_show_stack(stack)}"
        for stack in list(alike)[:_MAX_STACKS]
    ]
    places: dict[str, list[T]] = {}
    for stack in list(alike)[_MAX_STACKS:]:
        places.setdefault(show(stack[-1]), []).extend(alike[stack])
    lines = [f"  {listing(who)}  {place}" for place, who in places.items()]
    if len(lines) > _MAX_PLACES:
        lines[_MAX_PLACES:] = [f"  and {len(lines) - _MAX_PLACES} more places"]
    return [*texts, "\n".join(["Other running devices:", *lines])] if lines else texts


def raised_at(error: BaseException) -> Site | None:
    """The innermost line in the traceback of `error`, outside installed code if there is one."""
    found = _users((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
    written = [site for site in found if not is_installed(site[0].co_filename)]
    return (written or found)[-1] if found else None


def trimmed(error: BaseException) -> BaseException:
    """Drop our own frames from the start of a traceback, and return `error`."""
    entry = error.__traceback__
    while entry is not None and is_ours(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    return error if entry is None else BaseException.with_traceback(error, entry)


def show(site: Site | None) -> str:
    """`train.py:31 in step`, or `Cell In[3]:2 in step`."""
    return show_place(place(site))


def place(site: Site | None) -> Place:
    """The site in a form that is quick to hash, which a code object is not."""
    return site and (site[0].co_filename, site[1], site[0].co_name)


def show_place(place: Place) -> str:
    """As `show`."""
    if place is None:
        return ""
    path, line, function = place
    return one_line(f"{notebook.cell_name(path) or os.path.basename(path)}:{line} in {function}")


def innermost() -> dict[int, FrameType]:
    """The frame that each thread is in, by the thread's id."""
    # The result leads back to this frame, so a variable for it would make a cycle.
    return _without_collection(sys._current_frames)


def walk(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    """`frame` and then its callers, each with its line."""
    while frame is not None:
        yield frame, frame.f_lineno or 0
        frame = _without_collection(partial(getattr, frame, "f_back"))


def error_text(error: BaseException, *, internals: bool = False) -> str:
    """`error` as Python would print it, but without our own frames unless `internals`."""
    reports = [TracebackException.from_exception(error)]  # a tree: it has already cut any cycle
    for each in () if internals else reports:
        each.stack = users_frames(each.stack)
        reports += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])
    return printable("".join(reports[0].format()).removesuffix("\n"))


def users_frames(stack: StackSummary) -> StackSummary:
    """`stack` without our frames, nor those of the standard library that we call users through."""
    kept = [
        frame
        for frame in stack
        if not is_ours(frame.filename)
        and not frame.filename.startswith("<frozen importlib")
        and frame.filename not in (importlib.__file__, contextlib.__file__)
    ]
    for frame in kept:
        if (cell := notebook.cell_name(frame.filename)) and frame.line:  # which is read only once
            frame.filename = cell
    return StackSummary.from_list(kept)


def _of_worker(frame: FrameType | None) -> Stack:
    found = [(each.f_code, line) for each, line in walk(frame)]
    while found and not found.pop()[0].co_filename.startswith(_GROUND):
        pass  # the standard library's start of the thread
    return _users(reversed(found))


def _show_stack(stack: Stack) -> str:
    rows = [(code.co_filename, line, code.co_name, None) for code, line in stack[-_MAX_FRAMES:]]
    return printable("".join(users_frames(StackSummary.from_list(rows)).format()).rstrip())


def _few(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _users(sites: Iterable[Site]) -> Stack:
    return tuple(site for site in sites if not is_ours(site[0].co_filename))


def _without_collection(read: Callable[[], T]) -> T:
    # Python 3.11 may collect garbage in the middle of reading another thread's frames. A finalizer
    # can then let that thread run on, and the read deadlocks or follows a frame that is gone.
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return read()
    try:
        # One call into C, as `read` is C too, so that no other thread finds the collector off.
        return cast(T, list(map(operator.call, (gc.disable, read, gc.enable)))[1])
    except BaseException:
        gc.enable()
        raise


notebook.hide_frames(is_ours)
