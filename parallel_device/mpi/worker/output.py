"""A worker's standard streams, whose text goes to the host's in order with the step's result."""

import codecs
import io
from collections.abc import Callable
from typing import Any


class _Forwarder(io.RawIOBase):
    """The file under a standard stream. The stream's buffer lets in one writer at a time."""

    def __init__(self, name: str, send: Callable[[str, str], object]) -> None:
        self.name = f"<{name}>"
        self._stream = name
        self._send = send
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1 if self._stream == "stdout" else 2

    def write(self, data: Any) -> int:
        self._send(self._stream, self._decoder.decode(bytes(data)))
        return len(data)


def stream(name: str, send: Callable[[str, str], object]) -> io.TextIOWrapper:
    """A new `sys.stdout` or `sys.stderr`, which calls `send` with its name and lines."""
    buffer = io.BufferedWriter(_Forwarder(name, send))
    return io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
