"""Errors under IPython, and so in Jupyter, where code lives in cells and the shell prints them."""

import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from device_thread.errors import chain

_shell: Any = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()

cells: dict[str, int] = getattr(getattr(_shell, "compile", None), "_filename_map", {})
"""The number of each cell, by the file name that the shell made up. Each use is atomic.

An MPI worker has no shell, and is told those of its host.
"""


def cell_name(filename: str) -> str | None:
    """`Cell In[3]`, as the shell calls it, if this is the file of a cell."""
    return f"Cell In[{cells[filename]}]" if filename in cells else None


def hide_frames(is_hidden: Callable[[str], bool]) -> None:
    """Have the shell, if there is one, leave these files out, except after `%xmode --show`.

    `__tracebackhide__` would be needed in every function, and never hides the last frame.
    """
    if _shell is None:
        return
    printer = _shell.InteractiveTB
    render = printer.structured_traceback

    def render_the_rest(
        kind: Any = None, error: Any = None, head: Any = None, *args: Any, **options: Any
    ) -> Any:
        if not isinstance(head, TracebackType) or not getattr(printer, "skip_hidden", True):
            return render(kind, error, head, *args, **options)
        # It reads the tracebacks of causes from the errors, which a debugger then needs whole.
        whole = [(each, each.__traceback__) for each in chain(error)]
        try:
            for each, entries in whole:
                BaseException.with_traceback(each, _without(is_hidden, entries))
            return render(kind, error, _without(is_hidden, head), *args, **options)
        finally:
            for each, entries in whole:
                BaseException.with_traceback(each, entries)

    printer.structured_traceback = render_the_rest


def _without(is_hidden: Callable[[str], bool], entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry is not None:
        if not is_hidden(entry.tb_frame.f_code.co_filename):
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return entry
