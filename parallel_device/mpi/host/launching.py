"""Starting the MPI job, and waiting for its workers to call back."""

import contextlib
import json
import os
import queue
import secrets
import shlex
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from device_thread.errors import UnavailableError
from parallel_device.mpi.host import addresses, diagnosis
from parallel_device.mpi.host.launcher import Launcher
from parallel_device.mpi.invitation import Invitation, launcher_variables
from parallel_device.mpi.wire.channel import Channel
from parallel_device.mpi.wire.threads import spawn

_HANDSHAKE_SECONDS = 5.0


@dataclass(frozen=True)
class Launch:
    """How to start a job."""

    command: list[str]
    count: int
    address: str | None  # on which workers reach the host; `None` for a private socket
    timeout: float
    keep_alive: float
    launcher: tuple[str, ...]  # the start of `command`, as the user would write it
    variables: dict[str, str]  # to add to the launcher's environment


def start(launch: Launch) -> tuple[Launcher, list[Channel]]:
    """Start a job, and return it with a channel to each rank."""
    secret = secrets.token_bytes(32)
    arrivals: queue.SimpleQueue[tuple[Channel, int, int] | None] = queue.SimpleQueue()
    channels: dict[int, Channel] = {}
    with _listening(launch.address) as listener:
        launcher = Launcher(launch.command, launch.variables, lambda: arrivals.put(None))
        try:
            spawn(_accept, listener, secret, arrivals.put)
            invitation = Invitation(
                address=listener.getsockname(), secret=secret.hex(), variables=launcher_variables()
            )
            launcher.tell(json.dumps(invitation))
            setback = _gather(launch, arrivals, channels)
        except BaseException:
            _give_up(launcher, channels)
            raise
    if setback is not None:
        _give_up(launcher, channels)
        raise _error(launch, launcher, setback)
    launcher.echo = True
    return launcher, [channels[rank] for rank in range(launch.count)]


def _gather(
    launch: Launch, arrivals: queue.SimpleQueue[Any], channels: dict[int, Channel]
) -> diagnosis.Setback | None:
    """Fill `channels`, or say what went wrong."""
    deadline = time.monotonic() + launch.timeout
    while len(channels) < launch.count:
        try:
            left = min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)
            arrival = arrivals.get(timeout=left)
        except queue.Empty:
            event = f"only {len(channels)} connected within start_timeout={launch.timeout:g} s"
            return diagnosis.Setback(event, timed_out=True)
        if arrival is None:
            return diagnosis.Setback("the launcher ended first")
        channel, rank, size = arrival
        if size != launch.count:
            channel.dispose()
            return diagnosis.Setback(f"the job has {size} rank(s)", size=size)
        channels[rank] = channel
    return None


def _error(launch: Launch, launcher: Launcher, setback: diagnosis.Setback) -> UnavailableError:
    output = "\n".join(launcher.lines())
    # Once the host has stopped waiting, ranks complain of that.
    complaint = None if setback.timed_out or setback.size else launcher.complaint
    seen = diagnosis.Symptoms(
        launch.launcher, launch.count, launch.address, setback, complaint, output
    )
    return UnavailableError(
        f"could not start {launch.count} MPI worker(s): {diagnosis.explain(seen)}\n"
        f"The command was: {shlex.join(launch.command)}\n{launcher.last_words()}"
    )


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
                f"cannot listen for workers on {address or where}: {error}. {addresses.advice()}"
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
