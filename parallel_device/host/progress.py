"""A progress bar for a terminal or a notebook, which stays quiet anywhere else."""

import contextlib
import importlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

_REDRAW_SECONDS = 0.1  # in a notebook, whose server drops messages that come too fast


def progress_bar(
    title: str, total: int | None, *, shown: bool
) -> AbstractContextManager[Callable[[int], None]]:
    """Draw a bar within a `with` block, and give the function that moves it, from any thread."""
    if shown and _is_notebook():
        return _NotebookBar(title, total)
    if shown and sys.stderr is not None and sys.stderr.isatty():
        return _terminal_bar(title, total)
    return contextlib.nullcontext(lambda done: None)


def _is_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextlib.contextmanager
def _terminal_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    # Imported here, because rich takes as long to import as NumPy.
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.advance(task, done)


class _NotebookBar:
    """An output of the cell that is updated in place. rich would need ipywidgets for that."""

    def __init__(self, title: str, total: int | None) -> None:
        self._title = title
        self._total = total
        self._began = time.monotonic()
        self._lock = threading.Lock()  # guards the two fields below
        self._done = 0
        self._drawn_at = self._began

    def __enter__(self) -> Callable[[int], None]:
        display = importlib.import_module("IPython.display").display
        self._output = display(self._picture(0, self._total), raw=True, display_id=True)
        return self._advance

    def __exit__(self, *error: object) -> None:
        # Without a total, a browser would go on animating the bar.
        self._output.update(self._picture(self._done, self._total or self._done), raw=True)

    def _advance(self, more: int) -> None:
        now = time.monotonic()
        with self._lock:
            done = self._done = self._done + more
            if now - self._drawn_at < _REDRAW_SECONDS:
                return
            self._drawn_at = now
        self._output.update(self._picture(done, self._total), raw=True)

    def _picture(self, done: int, total: int | None) -> dict[str, str]:
        seconds = time.monotonic() - self._began
        count = f"{done}/{'?' if self._total is None else self._total} in {seconds:.0f} s"
        filled = "" if total is None else f' value="{done}" max="{total}"'
        return {
            "text/plain": f"{self._title} {count}",
            "text/html": f"{self._title} <progress{filled}></progress> {count}",
        }
