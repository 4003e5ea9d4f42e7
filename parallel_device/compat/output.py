"""The ranks' output, on its way to one of the host's streams in whole lines."""

import sys
import threading


class Output:
    """`sys.stdout` or `sys.stderr`, whatever that is at the time."""

    def __init__(self, name: str, keeps: bool) -> None:
        self._name, self._keeps = name, keeps
        self._is_terminal = getattr(sys, name) is not None and getattr(sys, name).isatty()
        self._lock = threading.Lock()  # guards the fields below, and keeps writes apart
        self._kept: dict[int, bytearray] = {}  # by rank, all that it has written
        self._unfinished: dict[int, bytearray] = {}  # by rank, the start of its next line
        self._in_mid_line: int | None = None  # the rank whose text the stream ends with, if so

    def add(self, rank: int, data: bytes) -> None:
        """Take what a rank has written. `b""` says that it has ended."""
        # Rank 0 has the keyboard, so its prompts and progress bars must be seen.
        is_urgent = not data or (self._is_terminal and rank == 0)
        end = len(data) if is_urgent else data.rfind(b"\n") + 1
        with self._lock:
            if self._keeps:
                self._kept.setdefault(rank, bytearray()).extend(data)
            line = self._unfinished.setdefault(rank, bytearray())
            if end or is_urgent:
                self._unfinished[rank] = bytearray(data[end:])
                self._write(rank, line + data[:end])
            else:
                line += data

    def lines(self, rank: int) -> list[str]:
        """All that a rank has written, if that is kept."""
        with self._lock:
            return self._kept.get(rank, b"").decode(errors="surrogateescape").splitlines()

    def _write(self, rank: int, data: bytearray) -> None:
        stream = getattr(sys, self._name)
        if not data or stream is None:
            return
        if self._in_mid_line not in (None, rank):
            data[:0] = b"\n"
        self._in_mid_line = None if data.endswith(b"\n") else rank
        if hasattr(stream, "buffer"):
            stream.flush()
            stream.buffer.write(data)
        else:  # such as a notebook's
            stream.write(data.decode(errors="replace"))
        stream.flush()
