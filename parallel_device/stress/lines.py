"""Switching devices between the lines of the program's own code."""

import ast
import contextlib
import functools
import inspect
import linecache
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from parallel_device.runtime.failures import stacks

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)


class LineSwitcher:
    """A trace function for the devices of one run. Only the running device is ever in it.

    A device that was stopped while it held a lock would block the next one, and with it the whole
    run. So there is no switch during an import, or while a lock that the program has named is held.
    """

    def __init__(self, home: str | None, switch: Callable[[stacks.Site], None]) -> None:
        self._home = home  # where the program lives, which may be among installed packages
        self._switch = switch
        self._locks: dict[int, Any] = {}
        self._importing = 0

    def __call__(self, frame: FrameType, event: str, arg: object) -> Any:
        filename = frame.f_code.co_filename
        if filename == "<frozen importlib._bootstrap>":
            self._importing += 1
            return self._in_import
        # Dataclasses and named tuples generate such code, and ours runs under the library's locks.
        if filename == "<string>" and frame.f_globals.get("__name__") != "__main__":
            return None
        at_home = self._home is not None and filename.startswith(self._home)
        foreign = filename.startswith("<frozen") or stacks.is_installed(filename)
        return None if stacks.is_ours(filename) or (foreign and not at_home) else self._on_line

    def _in_import(self, frame: FrameType, event: str, arg: object) -> Any:
        self._importing -= event == "return"
        return self._in_import

    def _on_line(self, frame: FrameType, event: str, arg: object) -> Any:
        if event == "line":
            if not self._importing and not any(map(_is_held, self._locks.values())):
                self._switch((frame.f_code, frame.f_lineno))
            for names in _lock_candidates(frame.f_code.co_filename).get(frame.f_lineno, ()):
                value = _look_up(frame, names)
                if isinstance(value, _LOCKS):
                    self._locks[id(value)] = value
        return self._on_line


def _is_held(lock: Any) -> bool:
    return bool(lock._is_owned() if hasattr(lock, "_is_owned") else lock.locked())


def _look_up(frame: FrameType, names: tuple[str, ...]) -> object:
    """The value of `a.b.c`, without running any of the program's code."""
    value = frame.f_locals.get(names[0], frame.f_globals.get(names[0]))
    for name in names[1:]:
        owner, value = value, inspect.getattr_static(value, name, None)
        if inspect.ismemberdescriptor(value):
            with contextlib.suppress(AttributeError, TypeError):
                value = value.__get__(owner)
    return value


@functools.lru_cache(maxsize=256)
def _lock_candidates(filename: str) -> dict[int, list[tuple[str, ...]]]:
    """By line, the dotted names in `with name:` and `name.acquire()`."""
    found: dict[int, list[tuple[str, ...]]] = {}
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))):
            if isinstance(node, ast.withitem):
                subject = node.context_expr
            elif isinstance(node, ast.Attribute) and node.attr == "acquire":
                subject = node.value
            else:
                continue
            names = tuple(ast.unparse(subject).split("."))
            if all(map(str.isidentifier, names)):
                found.setdefault(subject.lineno, []).append(names)
    return found
