"""Start a peer's processes, talk to them, and leave none behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from environments import python_for

from parallel_device.rules.cores import available_cores

ENVIRONMENTS = {"tensorflow": "tensorflow", "jax": "jax", "gloo": "torch"}
SETTINGS = {
    "PYTHONPATH": str(Path(__file__).parent),
    "OPENBLAS_NUM_THREADS": "1",  # a thread for each device, as we have
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "JAX_PLATFORMS": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_TLS": "self,sm",
}
START_LIMIT = 300


class Job:
    """`python -m module peer devices folder *args`, once, or for each rank of gloo and MPI.

    Each process calls `link.connect`, and `connections` holds this end of each, in rank order.
    """

    def __init__(self, module, peer, devices, *args, settings=()):
        self.peer = peer
        self.connections = []
        self.processes = []
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._log = stack.enter_context(open(folder / "log", "a+", errors="replace"))
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(str(folder / "socket"))
            server.listen(devices)
            stack.callback(self._end)
            python = python_for(ENVIRONMENTS[peer]) if peer in ENVIRONMENTS else sys.executable
            self._start([python, "-m", module, peer, devices, folder, *args], devices, settings)
            self._accept(server, devices if peer in ("gloo", "mpi") else 1)
            self.close = stack.pop_all().close

    def output(self):
        """What the processes have printed."""
        self._log.seek(0)
        return self._log.read()

    def signal(self, number):
        """Signal each process group that was started. MPI's ranks are in none of them."""
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, number)

    def _start(self, command, devices, settings):
        if self.peer == "mpi":
            binding = ["-bind-to", "core"] if devices <= available_cores() else []
            command = ["mpiexec", "-n", devices, *binding, *command]
        for rank in range(devices if self.peer == "gloo" else 1):
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | SETTINGS | dict(settings) | {"RANK": str(rank)},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )
            self.processes.append(process)

    def _accept(self, server, count):
        by_rank = {}
        deadline = time.monotonic() + START_LIMIT
        server.settimeout(1)
        while len(by_rank) < count:
            if time.monotonic() > deadline or any(p.poll() is not None for p in self.processes):
                raise RuntimeError(f"{self.peer} did not start:\n{self.output()}")
            with contextlib.suppress(TimeoutError):
                connection = Connection(server.accept()[0].detach())
                by_rank[connection.recv()] = connection
        self.connections = [by_rank[rank] for rank in range(count)]

    def _end(self):
        # Unless it is killed outright, mpiexec ends its ranks.
        self.signal(signal.SIGTERM if self.peer == "mpi" else signal.SIGKILL)
        for process in self.processes:
            process.wait()
        for connection in self.connections:
            connection.close()
