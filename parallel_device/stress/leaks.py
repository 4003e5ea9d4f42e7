"""Threads and memory that a program leaves behind, run after run."""

import contextlib
import gc
import itertools
import threading
import time
import tracemalloc
from collections.abc import Iterator
from typing import NamedTuple

from parallel_device.stress.report import CommandKind

_LEAKED_BYTES_A_RUN = 1024
_LEAKED_BYTES = 128 << 10  # in all: NumPy's cache of small buffers fills over many runs


class _Sample(NamedTuple):
    runs: int
    threads: set[threading.Thread]
    memory: dict[str, int]  # bytes, by the line that allocated them
    total: int


class Leaks:
    """A leak is growth from each of the last three samples to the next. A full cache has none."""

    def __init__(self, join_seconds: float) -> None:
        self._join_seconds = join_seconds
        self._known = set(threading.enumerate())
        self._samples: list[_Sample] = []

    def sample(self, runs: int) -> None:
        """Count threads and memory after so many runs. New threads get `join_seconds` to end."""
        deadline = time.monotonic() + self._join_seconds
        for thread in set(threading.enumerate()) - self._known - {threading.current_thread()}:
            # One that Python did not start, or is still starting, cannot be joined.
            if not isinstance(thread, threading._DummyThread) and thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0))
        self._known = set(threading.enumerate())
        gc.collect()
        lines = tracemalloc.take_snapshot().statistics("lineno")
        own = (__file__, tracemalloc.__file__)  # where all that a sample keeps is allocated
        memory = {str(s.traceback): s.size for s in lines if s.traceback[0].filename not in own}
        self._samples = [
            *self._samples[-2:],
            _Sample(runs, self._known, memory, sum(memory.values())),
        ]

    def found(self) -> Iterator[tuple[CommandKind, str]]:
        """The kind and the message of each leak."""
        if len(self._samples) < 3:
            return
        first, _, last = self._samples
        pairs, runs = list(itertools.pairwise(self._samples)), last.runs - first.runs
        if all(len(b.threads) > len(a.threads) for a, b in pairs):
            names = sorted(thread.name for thread in last.threads - first.threads)
            text = f"{runs} runs left {len(names)} threads running, such as {', '.join(names[:3])}."
            yield "thread_leak", f"{text} End them in `finally` or `with`."
        if last.total - first.total > _LEAKED_BYTES and all(
            b.total - a.total > _LEAKED_BYTES_A_RUN * (b.runs - a.runs) for a, b in pairs
        ):
            each = (last.total - first.total) // runs
            line = max(last.memory, key=lambda at: last.memory[at] - first.memory.get(at, 0))
            yield "memory_leak", f"memory grows by {each:,} bytes a run, most of all from {line}"


@contextlib.contextmanager
def tracing_memory() -> Iterator[None]:
    """Have `tracemalloc` on within the block."""
    with contextlib.ExitStack() as stack:
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
        yield
