"""Places in the user's code, as opposed to ours."""

import os
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import TypeAlias

import numpy as np

import device_thread.thread
from parallel_device.runtime import frames

Site: TypeAlias = tuple[CodeType, int]
"""A function and a line. It keeps no frame alive, and so no data."""

_GROUND = os.path.dirname(device_thread.__file__) + os.sep
_BOTTOM = device_thread.thread.__file__  # below it on a worker's stack, nothing is the user's
_OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, _GROUND)
_INSTALLED = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(np.__path__[0]) + os.sep)
_MAX_FRAMES = 12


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
        if code.co_filename == _BOTTOM:
            break
        frame = frame.f_back
    return None


def warning_level() -> int:
    """The `stacklevel` at which a warning from the calling function blames the user's line."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, file in enumerate(files, 1) if not is_ours(file)), 1)


def stack(frame: FrameType | None) -> tuple[Site, ...]:
    """The user's part of a worker thread's stack, outermost first."""
    found = [(each.f_code, line) for each, line in frames.walk(frame)]
    while found and not found.pop()[0].co_filename.startswith(_GROUND):
        pass  # the standard library's start of the thread
    return _users(reversed(found))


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
    """`train.py:31 in step`."""
    if site is None:
        return ""
    code, line = site
    return f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}"


def show_stack(sites: tuple[Site, ...]) -> str:
    """The innermost frames of a stack, as a traceback prints them."""
    rows = [(code.co_filename, line, code.co_name, None) for code, line in sites[-_MAX_FRAMES:]]
    return "".join(traceback.StackSummary.from_list(rows).format()).rstrip()


def _users(sites: Iterable[Site]) -> tuple[Site, ...]:
    return tuple(site for site in sites if not is_ours(site[0].co_filename))
