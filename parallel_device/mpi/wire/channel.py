"""The private connection between the host and one worker."""

import contextlib
import hmac
import os
import pickle
import secrets
import socket
import struct
import threading
from typing import Any

import numpy as np

_NONCE_BYTES = 32
_COUNT = struct.Struct("!I")
_JOINED_BYTES = 1 << 16  # a message up to this size takes one system call


class RefusedError(ConnectionError):
    """The other end does not know the secret."""


class _Skipped(bytearray):
    """In place of a buffer for which there was no memory. It holds the size, as text."""


def require_received(buffers: list[Any]) -> None:
    """Raise `MemoryError` if there was no room for one of a message's buffers."""
    for buffer in buffers:
        if type(skipped := memoryview(buffer).obj) is _Skipped:
            raise MemoryError(f"Unable to allocate {int(skipped):,} bytes for an array on its way")


class Channel:
    """Pickled tuples over a socket. Any thread may send, and one receives.

    Each end first proves that it knows the secret, so nothing from a stranger is ever unpickled.
    """

    def __init__(self, connection: socket.socket, secret: bytes, *, is_host: bool) -> None:
        self.socket = connection
        self._sending = threading.Lock()
        self._file = connection.makefile("rb")
        try:
            if connection.family != socket.AF_UNIX:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._authenticate(secret, is_host)
        except BaseException:
            self.dispose()
            raise

    def send(self, *message: Any) -> None:
        """Send a message. Arrays in it go without a copy."""
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(message, 5, buffer_callback=buffers.append)
        parts = [memoryview(body), *(buffer.raw() for buffer in buffers)]
        sizes = [part.nbytes for part in parts]
        frame: list[Any] = [struct.pack(f"!I{len(sizes)}Q", len(sizes), *sizes), *parts]
        with self._sending:
            for part in [b"".join(frame)] if sum(sizes) <= _JOINED_BYTES else frame:
                # Not `sendall`, whose timeout would limit the whole and not the silence.
                left = memoryview(part)
                while left:
                    left = left[self.socket.send(left) :]

    def post(self, *message: Any) -> None:
        """Send a short message without waiting behind a long one. A broken channel drops it."""

        def send() -> None:
            with contextlib.suppress(OSError):
                self.send(*message)

        if self._sending.locked():
            threading.Thread(target=send, name="parallel-device post", daemon=True).start()
        else:
            send()

    def receive(self) -> tuple[Any, ...]:
        """The next message. A closed channel raises `OSError`."""
        (count,) = _COUNT.unpack(self._read(_COUNT.size))
        body, *buffers = map(self._read, struct.unpack(f"!{count}Q", self._read(8 * count)))
        message: tuple[Any, ...] = pickle.loads(body, buffers=buffers)
        return message

    def shut(self) -> None:
        """End the connection, and with it every send and receive. It takes no lock."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """In a forked child, let go of the parent's connection without ending it."""
        with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), self.socket.fileno(), inheritable=False)

    def dispose(self) -> None:
        """Free the socket. For the receiving thread, when it is done."""
        self.shut()
        self._file.close()
        with self._sending:
            self.socket.close()

    def _read(self, size: int) -> Any:
        try:
            buffer: Any = bytearray(size) if size <= _JOINED_BYTES else np.empty(size, np.uint8)
        except MemoryError:  # it is an error of whoever needs the buffer, and the channel goes on
            for start in range(0, size, _JOINED_BYTES):
                self._read(min(_JOINED_BYTES, size - start))
            return _Skipped(b"%d" % size)
        if size and self._file.readinto(buffer) != size:
            raise ConnectionResetError("the connection was closed")
        return buffer

    def _authenticate(self, secret: bytes, is_host: bool) -> None:
        ours = secrets.token_bytes(_NONCE_BYTES)
        self.socket.sendall(ours)
        theirs = bytes(self._read(_NONCE_BYTES))
        # The role is signed too, so that a challenge cannot be reflected.
        role, other = (b"host", b"worker") if is_host else (b"worker", b"host")
        proof = hmac.digest(secret, role + theirs + ours, "sha256")
        expected = hmac.digest(secret, other + ours + theirs, "sha256")
        if not is_host:
            self.socket.sendall(proof)
        if not hmac.compare_digest(bytes(self._read(len(expected))), expected):
            raise RefusedError("the other end does not know the secret")
        if is_host:
            self.socket.sendall(proof)
