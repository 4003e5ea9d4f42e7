"""One rank's process, as the host sees it."""

import contextlib
import os
import re
import select
import signal
import socket
import threading
import time
from typing import Any

from device_thread.errors import UnavailableError
from parallel_device.compat.mpi4py._wire import NUMBER, Channel, Place
from parallel_device.compat.output import Output
from parallel_device.rules import memory
from parallel_device.runtime.failures import stacks

DESCRIPTORS = 5
"""How many the host holds for each rank."""

_CHUNK_BYTES = 1 << 16
_SOCKET_BYTES = 4 << 20  # a wish, which the system may cut down
_DUMP_SECONDS = 0.5
_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+) in (.*)\n')
_LAST_FRAME = re.compile(r'(?m)^  (File "<string>", line \d+ in <module>|\.\.\.)\n\Z')


class Process:
    """It belongs to its device while a step runs, and else to the host. Anybody may call `stack`.

    `alarm` is a pair of sockets. The first becomes readable once the run must stop.
    """

    def __init__(
        self,
        rank: int,
        server: socket.socket,
        alarm: tuple[socket.socket, socket.socket],
        stdin: int,
        outputs: tuple[Output, Output],
    ) -> None:
        self.rank = rank
        self.status: int | None = None  # negative for a signal
        self._dumping = threading.Lock()  # guards `_dumps`
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            pairs = [socket.socketpair() for _ in range(2)] + [_pipe() for _ in range(3)]
            self._lifeline, self._socket, self._dumps, *streams = (
                ours.enter_context(end) for end, _ in pairs
            )
            lifeline, *own, stdout, stderr = (theirs.enter_context(e).fileno() for _, e in pairs)
            for end in pairs[1]:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            with contextlib.suppress(ConnectionError):  # which the missing answer shows too
                socket.send_fds(
                    server, [b"r"], [lifeline, alarm[1].fileno(), *own, stdin, stdout, stderr]
                )
            theirs.close()
            self._pid = self._read_number()
            self._closing = ours.pop_all()
        self._alarm = alarm[0].fileno()
        self._channel = Channel(self._socket.fileno(), memory.take)
        self._streams = {each.fileno(): out for each, out in zip(streams, outputs, strict=True)}
        self._poller = select.poll()
        for descriptor in self._alarm, self._socket, self._lifeline, *self._streams:
            self._poller.register(descriptor, select.POLLIN)

    def send(self, message: object) -> None:
        """Answer the rank. If it has died, the next `receive` tells."""
        with contextlib.suppress(ConnectionError):
            self._channel.send(message)

    def receive(self) -> Any:
        """Its next request, after all that it has printed. `None` after its end or a stop."""
        while self.status is None:
            ready = self._poll(None)
            if self._alarm in ready:
                break
            if self._channel.descriptor in ready:
                try:
                    return self._channel.receive()
                except ConnectionError:
                    self._stop_polling(self._channel.descriptor)
        return None

    def stack(self) -> list[Place]:
        """Where the script is, or where it has crashed. Outermost first."""
        text, deadline = "", time.monotonic() + _DUMP_SECONDS
        with self._dumping, contextlib.suppress(ValueError):  # it is closed
            waiter = select.poll()
            waiter.register(self._dumps, select.POLLIN)
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGURG)
            while not _LAST_FRAME.search(text) and waiter.poll(_milliseconds_until(deadline)):
                if not (data := os.read(self._dumps.fileno(), _CHUNK_BYTES)):
                    break
                text += data.decode("ascii", "replace")
        frames = [
            (_plain(file), int(line), _plain(name)) for file, line, name in _FRAME.findall(text)
        ]
        return [frame for frame in frames[-2::-1] if not stacks.is_ours(frame[0])]

    def crash(self) -> int | None:
        """The signal that has ended it, if one has."""
        self._poll(0)
        return -self.status if self.status is not None and self.status < 0 else None

    def let_finish(self, deadline: float) -> None:
        """Wait until it has ended, and whatever it has started has closed its streams."""
        self._stop_polling(self._alarm)
        self._stop_polling(self._channel.descriptor)
        while (self.status is None or self._streams) and time.monotonic() < deadline:
            self._poll(_milliseconds_until(deadline))

    def kill(self) -> None:
        """Have the server end it, and all that it has started."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Kill it, wait until it is gone, and pass on its last output."""
        self.kill()
        with self._dumping, self._closing:
            with contextlib.suppress(UnavailableError):
                self._read_status()
                self._lifeline.recv(1)  # which the server closes once the process is gone
            for descriptor, output in self._streams.items():
                os.set_blocking(descriptor, False)
                with contextlib.suppress(BlockingIOError):
                    output.add(self.rank, os.read(descriptor, _CHUNK_BYTES))
                output.add(self.rank, b"")

    def _poll(self, milliseconds: float | None) -> dict[int, int]:
        """Wait for any news, pass on output, note an exit, and say which descriptors were ready."""
        ready = dict(self._poller.poll(milliseconds))
        for descriptor in ready:
            if output := self._streams.get(descriptor):
                data = os.read(descriptor, _CHUNK_BYTES)  # all that a pipe can hold
                if not data:
                    self._stop_polling(descriptor)
                    del self._streams[descriptor]
                output.add(self.rank, data)
            elif descriptor == self._lifeline.fileno():
                self._stop_polling(descriptor)
                self._read_status()
        return ready

    def _stop_polling(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._poller.unregister(descriptor)

    def _read_status(self) -> None:
        if self.status is None:
            try:
                self.status = self._read_number()
            except UnavailableError:  # so nobody else will end it
                self.status = -signal.SIGKILL
                with contextlib.suppress(OSError):
                    os.killpg(self._pid, signal.SIGKILL)
                raise

    def _read_number(self) -> int:
        with contextlib.suppress(ConnectionError):
            if data := self._lifeline.recv(NUMBER.size, socket.MSG_WAITALL):
                return int(NUMBER.unpack(data)[0])
        raise UnavailableError(
            f"the server that starts rank {self.rank} has ended. It may have been killed, or have "
            "run out of memory or processes. Try fewer devices."
        )


def _pipe() -> tuple[Any, Any]:
    reader, writer = os.pipe()
    return open(reader, "rb", 0), open(writer, "wb", 0)


def _milliseconds_until(deadline: float) -> float:
    return 1000 * max(deadline - time.monotonic(), 0)


def _plain(text: str) -> str:
    """`faulthandler` escapes all but ASCII, and leaves backslashes as they are."""
    escape = r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})"
    return re.sub(escape, lambda found: chr(int(found[1][1:], 16)), text)
