"""Starting the MPI job, and waiting for its workers to call back."""

import contextlib
import json
import os
import queue
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from device_thread.errors import UnavailableError
from parallel_device.mpi.wire.channel import Channel
from parallel_device.mpi.wire.threads import spawn

_HANDSHAKE_SECONDS = 5.0
_EXIT_SECONDS = 2.0


@dataclass(frozen=True)
class Launch:
    """How to start a job."""

    command: list[str]
    count: int
    address: str | None  # on which workers reach the host; `None` for a private socket
    timeout: float
    keep_alive: float


class Launcher:
    """The launcher's process. What it and compiled code print goes to standard error."""

    def __init__(self, command: list[str], on_exit: Callable[[], object]) -> None:
        try:
            # In a session of its own, so that Ctrl-C reaches the host alone.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise UnavailableError(f"cannot run the launcher {command[0]}: {error}") from None
        self.echo = False  # whether its output is passed on, besides being kept
        self._tail: deque[str] = deque(maxlen=12)
        self._pump = spawn(self._pass_output_on)
        self._reaper = spawn(self._reap, on_exit)

    def tell(self, text: str) -> None:
        """Write to rank 0's standard input, which no other process can read."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as stdin:
            stdin.write(text.encode() + b"\n")

    def last_words(self) -> str:
        """Its exit status and the end of its output, for a message."""
        status = self._process.returncode
        ended = "" if status is None else f" exited with status {status}"
        output = "".join(f"\n  {line}" for line in self._tail.copy())
        return f"The launcher{ended or ' is running'}" + (f", and said:{output}" if output else ".")

    def end(self, patience: float) -> None:
        """Give it so long to exit, and then end it and the workers."""
        self._reaper.join(patience)
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._reaper.is_alive():
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, number)
                self._reaper.join(_EXIT_SECONDS)
        self._pump.join(_EXIT_SECONDS)

    def _reap(self, on_exit: Callable[[], object]) -> None:
        self._process.wait()
        on_exit()

    def _pass_output_on(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for data in output:
                line = data.decode(errors="replace")
                if line.strip(" =\r\n"):
                    self._tail.append(line.rstrip()[:200])
                if self.echo:
                    with contextlib.suppress(Exception):
                        sys.stderr.write(line)


def start(launch: Launch) -> tuple[Launcher, list[Channel]]:
    """Start a job, and return it with a channel to each rank."""
    secret = secrets.token_bytes(32)
    arrivals: queue.SimpleQueue[tuple[Channel, int, int] | None] = queue.SimpleQueue()
    channels: dict[int, Channel] = {}
    with _listening(launch.address) as listener:
        launcher = Launcher(launch.command, lambda: arrivals.put(None))
        try:
            spawn(_accept, listener, secret, arrivals.put)
            launcher.tell(json.dumps({"address": listener.getsockname(), "secret": secret.hex()}))
            problem = _gather(launch, arrivals, channels)
        except BaseException:
            _give_up(launcher, channels)
            raise
    if problem is not None:
        _give_up(launcher, channels)
        raise UnavailableError(
            f"could not start {launch.count} MPI worker(s): {problem}\n"
            f"The command was: {shlex.join(launch.command)}\n{launcher.last_words()}"
        )
    launcher.echo = True
    return launcher, [channels[rank] for rank in range(launch.count)]


def _gather(
    launch: Launch, arrivals: queue.SimpleQueue[Any], channels: dict[int, Channel]
) -> str | None:
    """Fill `channels`, or say what went wrong."""
    deadline = time.monotonic() + launch.timeout
    while len(channels) < launch.count:
        try:
            left = min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)
            arrival = arrivals.get(timeout=left)
        except queue.Empty:
            return (
                f"only {len(channels)} connected within start_timeout={launch.timeout:g} s. "
                "Check that the hosts let you in without a password, and can reach this machine."
            )
        if arrival is None:
            return (
                "the launcher ended first. Check that the command works by itself, and that every "
                "host has this Python, at this path, with parallel-device and mpi4py."
            )
        channel, rank, size = arrival
        if size != launch.count:
            channel.dispose()
            return (
                f"the job has {size} rank(s). Pass {{n}} to the launcher, and use the launcher of "
                "the MPI that mpi4py loads."
            )
        channels[rank] = channel
    return None


def _give_up(launcher: Launcher, channels: dict[int, Channel]) -> None:
    for channel in channels.values():
        channel.dispose()
    launcher.end(0)


@contextlib.contextmanager
def _listening(address: str | None) -> Iterator[socket.socket]:
    """A listener that exists only while the workers start."""
    with contextlib.ExitStack() as stack:
        if address is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pdev-"))
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            where: Any = os.path.join(folder, "host")
        else:
            listener, where = stack.enter_context(socket.socket()), (address, 0)
        try:
            listener.bind(where)
        except OSError as error:
            raise UnavailableError(
                f"cannot listen for workers on {address or where}: {error}. "
                "Pass address= a name or address of this machine that they can reach."
            ) from None
        listener.listen(socket.SOMAXCONN)
        try:
            yield listener
        finally:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # ends the `accept`


def _accept(listener: socket.socket, secret: bytes, arrive: Callable[[Any], None]) -> None:
    with contextlib.suppress(OSError):
        while True:
            # A thread each, so that a silent stranger holds nobody up.
            spawn(_greet, listener.accept()[0], secret, arrive)


def _greet(connection: socket.socket, secret: bytes, arrive: Callable[[Any], None]) -> None:
    connection.settimeout(_HANDSHAKE_SECONDS)
    try:
        channel = Channel(connection, secret, is_host=True)
    except OSError:
        return
    try:
        arrive((channel, *channel.receive()))
    except OSError:
        channel.dispose()
