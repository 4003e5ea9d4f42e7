"""The program of each MPI rank: connect to the host, and do as it says until it hangs up."""

import codecs
import contextlib
import importlib
import io
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from device_thread import DeviceThread
from device_thread.errors import DataLossError
from parallel_device.mpi.wire.channel import Channel
from parallel_device.mpi.wire.packing import Packed, pack
from parallel_device.mpi.wire.portable import Failure
from parallel_device.mpi.wire.requests import History, RunRequest
from parallel_device.mpi.wire.threads import spawn
from parallel_device.mpi.worker import breakage, joining, store, transfers
from parallel_device.mpi.worker.execution import Execution
from parallel_device.rules.topology import Topology
from parallel_device.runtime import blas
from parallel_device.runtime.state import Assignments, Cell, Value
from parallel_device.runtime.step import StepConfig

_FINALIZE_SECONDS = 1.0


class Worker:
    """Each `_on_` method handles one message from the host, on the main thread."""

    def __init__(self, channel: Channel, world: Any) -> None:
        self._channel = channel
        self._world = world
        self._device = DeviceThread(f"rank {world.rank}")
        self.executions: dict[int, Execution] = {}  # unfinished; each use is atomic
        self._parcels: dict[int, list[Any]] = {}  # of the current step
        self._serial = self._abandoned = 0  # as in `History`
        # The last step's assignments. The device's thread sets it before it answers the host,
        # and the main thread takes it when the host has begun another step.
        self._pending: tuple[int, dict[Cell, Value]] = (0, {})
        self._streams = [_stream(channel, name) for name in ("stdout", "stderr")]
        sys.stdout, sys.stderr = self._streams

    def serve(self) -> None:
        """Handle messages until the channel ends."""
        with contextlib.suppress(OSError):
            while True:
                self._handle(*self._channel.receive())

    def _handle(self, kind: str, *content: Any) -> None:
        getattr(self, f"_on_{kind}")(*content)

    def _on_setup(
        self, _: int, topology: Topology, seed: int, blas_threads: int | None, keep_alive: float
    ) -> None:
        store.core.topology = topology
        self._config = StepConfig(topology, seed, math.inf)
        if blas_threads is not None:
            blas.limit.request(self, blas_threads)
            self._device.post(blas.limit.apply_to_this_thread)
        if keep_alive < math.inf:
            _give_up_on_silence(self._channel.socket, keep_alive)
            spawn(self._show_signs_of_life, keep_alive / 4)

    def _on_run(self, number: int, request: RunRequest, uploads: Packed, call: Packed) -> None:
        self._on_free(0, request.freed)
        if request.history.current <= self._abandoned:  # it was overtaken on its way
            self._channel.send("done", number, None, Failure(None, 0, False, None, []), [])
            return
        self._catch_up(request.history)
        if request.folder is not None:
            with contextlib.suppress(OSError):  # another machine may not have it
                os.chdir(request.folder)
        if missing := [folder for folder in request.path if folder not in sys.path]:
            sys.path[:0] = missing
            importlib.invalidate_caches()
        execution = Execution(self._channel, self._world, self._config, number, request)
        execution.relay.parcels = self._parcels
        self.executions[number] = execution
        wind_up = partial(self._wind_up, number)
        self._device.post(partial(_or_exit, execution.run, uploads, call, wind_up))

    def _catch_up(self, history: History) -> None:
        """Settle the steps before the current one."""
        self._on_abandon(history.abandoned)
        if history.current > self._serial:
            (serial, assigned), self._pending = self._pending, (0, {})
            for cell, value in assigned.items() if serial == history.committed else ():
                cell.values[self._world.rank] = value
            self._serial, self._parcels = history.current, {}

    def _wind_up(self, number: int, execution: Execution) -> None:
        if not execution.member.abandoned:  # which cannot change, now that it has finished
            assigned = dict(execution.member.feature(Assignments))
            self._pending = execution.request.history.current, assigned
        for stream in self._streams:
            if not stream.closed:
                stream.flush()
        del self.executions[number]

    def _on_reply(self, number: int, *reply: Any) -> None:
        self.executions[number].relay.hear(*reply)

    def _on_stop(self, number: int) -> None:
        if (execution := self.executions.get(number)) is not None:
            execution.stop()

    def _on_abandon(self, serial: int) -> None:
        if serial <= self._abandoned:
            return
        self._abandoned = serial
        for execution in self.executions.copy().values():
            execution.step.stop()
            execution.step.abandon([execution.member])
        # Always, since the host counts on a new thread, which it will have initialised.
        self._device.close(timeout=0)
        self._device = DeviceThread(self._device.name)
        self._device.post(blas.limit.apply_to_this_thread)

    def _on_ship(self, _: int, parcel: int, to: int, tag: int) -> None:
        # A thread each, so that a slow receiver holds up no later message.
        spawn(self._ship, self._parcels.pop(parcel, None), to, tag)

    def _ship(self, leaves: list[Any] | None, to: int, tag: int) -> None:
        try:
            if leaves is None:  # a later step has begun, and the receiver would wait for ever
                raise DataLossError("an abandoned thread awaits a message that is gone")
            exchange = transfers.Exchange(self._world, tag)
            for leaf in leaves:
                exchange.send(to, leaf)
            exchange.finish()
        except BaseException as error:
            breakage.end_job(self._channel, error)

    def _on_fetch(self, number: int, key: int) -> None:
        self._channel.send("fetched", number, pack(store.held[key]))

    def _on_read(self, number: int, key: int, history: History) -> None:
        self._catch_up(history)
        values = store.held[key]._cell.values if key in store.held else {}
        self._channel.send("value", number, pack(values.get(self._world.rank, ([], None))))

    def _on_ping(self, number: int) -> None:
        self._channel.send("pong", number)

    def _on_free(self, _: int, keys: list[int]) -> None:
        for key in keys:
            store.held.pop(key, None)

    def _show_signs_of_life(self, interval: float) -> None:
        never = threading.Event()
        with contextlib.suppress(OSError):
            while not never.wait(interval):
                self._channel.send("alive", 0)


class _Forwarder(io.RawIOBase):
    """The file under a standard stream. The stream's buffer lets in one writer at a time."""

    def __init__(self, channel: Channel, name: str) -> None:
        self.name = name
        self._channel = channel
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1 if self.name == "stdout" else 2

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            self._channel.send("print", 0, self.name, self._decoder.decode(bytes(data)))
        return len(data)


def _stream(channel: Channel, name: str) -> io.TextIOWrapper:
    """A standard stream whose lines go to the host's, in order with the step's result."""
    buffer = io.BufferedWriter(_Forwarder(channel, name))
    return io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)


def _or_exit(fn: Callable[..., object], *args: Any) -> None:
    """Run work that others wait for. If it breaks, a lost worker is better than a hang."""
    try:
        fn(*args)
    except OSError:
        pass  # the channel has ended, and the main thread is leaving
    except BaseException:
        breakage.crash()


def _give_up_on_silence(connection: socket.socket, seconds: float) -> None:
    """Have the kernel end the connection when the host has not acknowledged us for so long."""
    if connection.family != socket.AF_UNIX and hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = min(math.ceil(seconds * 1000), 2**31 - 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def main() -> None:
    """Be one device. No thread, however stuck, keeps the process from exiting afterwards."""
    from mpi4py import MPI  # importing it starts MPI

    try:
        worker = Worker(joining.join(MPI.COMM_WORLD), MPI.COMM_WORLD)
        worker.serve()
    except BaseException:
        breakage.crash()
    if not worker.executions:
        # It waits for the other ranks, which may be gone, and holds the GIL: no thread can end it.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, _FINALIZE_SECONDS)
        MPI.Finalize()
    os._exit(0)


if __name__ == "__main__":
    main()
