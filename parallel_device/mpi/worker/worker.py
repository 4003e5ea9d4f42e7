"""What a rank does with the host's messages."""

import contextlib
import importlib
import math
import os
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

from device_thread import DeviceThread
from parallel_device.mpi.peers.progress import Progress
from parallel_device.mpi.wire import logs
from parallel_device.mpi.wire.channel import Channel
from parallel_device.mpi.wire.packing import pack
from parallel_device.mpi.wire.portable import Failure
from parallel_device.mpi.wire.reports import Verdict
from parallel_device.mpi.wire.requests import Answer, History, RunRequest, Surroundings
from parallel_device.mpi.wire.threads import spawn
from parallel_device.mpi.worker import breakage, output, store
from parallel_device.mpi.worker.execution import Execution
from parallel_device.mpi.worker.watch import Watch
from parallel_device.rules.topology import Topology
from parallel_device.runtime import blas
from parallel_device.runtime.failures import notebook
from parallel_device.runtime.state import Assignments, Cell, Value
from parallel_device.runtime.step import StepConfig


class Worker:
    """Each `_on_` method handles one message from the host, on the main thread.

    The fields are that thread's, except where a comment says.
    """

    def __init__(self, channel: Channel, mpi: Any) -> None:
        self._channel = channel
        self._pid = os.getpid()
        self.progress = Progress(mpi, self._break)
        self._rank = self.progress.network.rank
        self._watch = Watch()
        spawn(_or_exit, self._watch.run)
        self._device = DeviceThread(f"rank {self._rank}")
        self.executions: dict[int, Execution] = {}  # unfinished; each use is atomic
        self._number = 0  # of the latest execution; any thread reads it
        self._serial = self._abandoned = self._failures = 0  # as in `History`
        self._task: store.Delivery | None = None  # for the next chunk of a map
        # The last step's assignments. The device's thread sets it before it answers the host,
        # and the main thread takes it when the host has begun another step.
        self._pending: tuple[int, dict[Cell, Value]] = (0, {})
        self._jax_has_x64 = False  # on the host, when last told
        self._reloads: dict[str, int] = {}
        self._outdated: set[str] = set()  # modules that it had imported before the host's reload
        self._logs = logs.Mirror(partial(self._forward, "log"))
        logs.forward_loguru(partial(self._forward, "loguru"))
        self._streams = [output.stream(name, self._print) for name in ("stdout", "stderr")]
        sys.stdout, sys.stderr = self._streams
        os.register_at_fork(after_in_child=self._after_fork)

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
        self._blas_threads = blas_threads
        if blas_threads is not None:
            blas.limit_later_imports(blas_threads)
            blas.limit.request(self, blas_threads)
        self._limit_device_thread()
        if keep_alive < math.inf:
            _give_up_on_silence(self._channel.socket, keep_alive)
            spawn(self._show_signs_of_life, keep_alive / 4)
        self._failures = 0  # tests set one job up again and again
        self.progress.split(topology.mesh)

    def _on_run(self, number: int, request: RunRequest) -> None:
        self._on_free(0, request.freed)
        if request.history.current <= self._abandoned:  # it was overtaken on its way
            self._channel.send("done", number, Answer(None, Failure()))
            return
        self._on_catch_up(0, request.history)
        self._take_over(request.surroundings)
        task = self._task if request.task is None else store.Delivery(request.task)
        self._task = None if request.more_args is None else task
        execution = Execution(
            self._channel, self.progress, self._watch, self._config, number, request
        )
        if self._outdated:
            execution.warnings.append(
                f"the host has reloaded {', '.join(sorted(self._outdated))}, but the workers still "
                "run the code that they imported before. Call device.restart()."
            )
        self.executions[number], self._number = execution, number
        self._device.post(partial(_or_exit, execution.run, request, task, self._wind_up))

    def _on_catch_up(self, _: int, history: History) -> None:
        """Finish with the steps before the current one."""
        self._abandon(history.abandoned)
        for _ in range(self._failures, history.failures):
            self._failures += 1
            with self.progress as network:
                network.settle(history.failed)
            self.progress.carry_on()
        if history.current > self._serial:
            (serial, assigned), self._pending = self._pending, (0, {})
            if serial == history.committed:
                for cell, value in assigned.items():
                    cell.values[self._rank] = value
            self._serial, self._task = history.current, None

    def _abandon(self, serial: int) -> None:
        if serial <= self._abandoned:
            return
        self._abandoned = serial
        for execution in self.executions.copy().values():
            execution.step.stop()
            execution.step.abandon([execution.member])
        # Always, since the host counts on a new thread, which it will have initialised.
        self._device.close(timeout=0)
        self._device = DeviceThread(self._device.name)
        self._limit_device_thread()

    def _limit_device_thread(self) -> None:
        if self._blas_threads is not None:
            setters = blas.limit.follow_imports().values()
            self._device.post(partial(blas.limit_this_thread, setters, self._blas_threads))

    def _take_over(self, host: Surroundings) -> None:
        if host.folder is not None:
            with contextlib.suppress(OSError):  # another machine may not have it
                os.chdir(host.folder)
        if missing := [folder for folder in host.path if folder not in sys.path]:
            sys.path[:0] = missing
            importlib.invalidate_caches()
        self._logs.follow(host.logging)
        if host.jax_has_x64 != self._jax_has_x64:
            self._jax_has_x64 = host.jax_has_x64
            os.environ["JAX_ENABLE_X64"] = str(host.jax_has_x64)  # which its import reads
            if jax := getattr(sys.modules.get("jax"), "config", None):
                jax.update("jax_enable_x64", host.jax_has_x64)
        notebook.cells.update(host.cells)
        news, self._reloads = host.reloads.items() - self._reloads.items(), host.reloads
        self._outdated.update(name for name, _ in news if name in sys.modules)

    def _wind_up(self, execution: Execution) -> None:
        if not execution.member.abandoned:  # which cannot change, now that it has finished
            assigned = dict(execution.member.feature(Assignments))
            self._pending = execution.history.current, assigned
        for stream in self._streams:
            if not stream.closed:
                stream.flush()
        del self.executions[execution.number]

    def _on_stop(self, number: int, verdict: Verdict | None, agreed: Mapping[int, int]) -> None:
        if (execution := self.executions.get(number)) is not None:
            execution.stop(verdict, agreed)

    def _on_doom(self, number: int, limits: Mapping[int, int]) -> None:
        if (execution := self.executions.get(number)) is not None:
            execution.step.doom(limits)

    def _on_fetch(self, number: int, key: int) -> None:
        self._channel.send("fetched", number, pack(store.held[key]))

    def _on_read(self, number: int, key: int, history: History) -> None:
        self._on_catch_up(0, history)
        values = store.held[key]._cell.values if key in store.held else {}
        self._channel.send("value", number, pack(values.get(self._rank, ([], None))))

    def _on_ping(self, number: int) -> None:
        self._channel.send("pong", number)

    def _on_free(self, _: int, keys: list[int]) -> None:
        for key in keys:
            store.held.pop(key, None)

    # The rest is for any thread.

    def _break(self, error: BaseException) -> NoReturn:
        number = self._number
        execution = self.executions.get(number)
        breakage.end_job(self._channel, error, number, execution.member if execution else None)

    def _print(self, stream: str, text: str) -> None:
        if os.getpid() == self._pid:
            self._forward("print", stream, text)
        else:
            print(text, end="", file=getattr(sys, f"__{stream}__"), flush=True)

    def _forward(self, kind: str, *content: Any) -> None:
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self._channel.send(kind, self._number, *content)

    def _after_fork(self) -> None:
        """A child of device code shares neither the channel nor MPI."""
        self._channel.disown()
        self._logs.follow(logs.NO_SETTINGS)
        for execution in self.executions.values():
            execution.step.disown()

    def _show_signs_of_life(self, interval: float) -> None:
        never = threading.Event()
        with contextlib.suppress(OSError):
            while not never.wait(interval):
                self._channel.send("alive", 0)


def _or_exit(fn: Callable[..., object], *args: Any) -> None:
    """Run work that others wait for. If it breaks, a lost worker is better than a hang."""
    try:
        fn(*args)
    except BaseException:
        breakage.crash()


def _give_up_on_silence(connection: socket.socket, seconds: float) -> None:
    """Have the kernel end the connection when the host has not acknowledged us for so long."""
    if connection.family != socket.AF_UNIX and hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = min(math.ceil(seconds * 1000), 2**31 - 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
