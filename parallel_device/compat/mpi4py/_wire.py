"""The channel between a rank and its device. They take turns to send.

Its two ends know this module by different names, so messages hold none of our classes.
"""

import pickle
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Place: TypeAlias = tuple[str, int, str]
"""A file, a line and a function's name."""
Post: TypeAlias = tuple[str, Any, dict[str, Any]]
"""One call for the device to make: its kind in the device's table, its data, and its options."""

WORLD, SELF = 0, 1
"""The numbers and the identities of the first two communicators."""
NUMBER = struct.Struct("i")
"""A process id or an exit status, from the fork server."""

_HEAD = struct.Struct("QI")  # the size of the pickle, and the number of buffers beside it
_APART_BYTES = 32 << 10  # a larger buffer is not copied into the pickle


class Channel:
    """Pickles over a socket, which it does not own. It belongs to one thread at a time."""

    def __init__(self, descriptor: int, allocate: Callable[[int], Any] | None = None) -> None:
        self.descriptor = descriptor
        self._reader = open(descriptor, "rb", closefd=False)  # noqa: SIM115
        self._writer = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._allocate = allocate or (lambda size: np.empty(size, np.uint8))

    def send(self, message: object) -> None:
        """Send one message. Wrap data in a `PickleBuffer`, and it goes without a copy."""
        apart: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes <= _APART_BYTES:
                return True
            apart.append(raw)
            return False

        body = pickle.dumps(message, 5, buffer_callback=is_small)
        sizes = struct.pack(f"{len(apart)}Q", *map(len, apart)) if apart else b""
        for left in memoryview(_HEAD.pack(len(body), len(apart)) + sizes + body), *apart:
            while left:
                left = left[self._writer.write(left) :]

    def receive(self) -> Any:
        """The next message. Once the other end has closed, it raises `ConnectionError`."""
        size, count = _HEAD.unpack(self._fill(bytearray(_HEAD.size)))
        body = self._fill(bytearray(8 * count + size))
        if not count:
            return pickle.loads(body)
        apart = [self._fill(self._allocate(n)) for n in struct.unpack_from(f"{count}Q", body)]
        return pickle.loads(memoryview(body)[8 * count :], buffers=apart)

    def _fill(self, buffer: Any) -> Any:
        if self._reader.readinto(buffer) < len(buffer):
            raise ConnectionResetError("the channel was closed")
        return buffer
