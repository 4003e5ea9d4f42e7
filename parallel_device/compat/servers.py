"""The host's side of the fork servers, from which ranks are started."""

import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence

from parallel_device.runtime import blas

# The server finds our `mpi4py` before any other, and never imports `parallel_device`.
_START = """\
import sys
path, sys.path = [each for each in sys.path if each], [sys.argv[1]]
import mpi4py
sys.path = path
from mpi4py import _server
_server.main(int(sys.argv[2]))
"""


class Servers:
    """A few fork servers, which start on first use and last as long as this object.

    Each has a hash seed of its own. With one for all, a program that counts on every rank to go
    through a set in the same order would work here, and fail under `mpiexec`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the list
        self._running: list[tuple[socket.socket, subprocess.Popen[bytes]]] = []
        weakref.finalize(self, _stop, self._running, os.getpid())

    def controls(self, count: int) -> Sequence[socket.socket]:
        """The sockets of so many servers. They may still be loading."""
        with self._lock:
            while len(self._running) < count:
                self._running.append(_start(hash_seed=len(self._running) + 1))
            return [control for control, _ in self._running[:count]]


def _start(hash_seed: int) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    defaults = dict.fromkeys(blas.VARIABLES, "1") | {"PYTHONHASHSEED": str(hash_seed)}
    ours, theirs = socket.socketpair()
    with theirs:
        return ours, subprocess.Popen(
            [sys.executable, "-c", _START, os.path.dirname(__file__), str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=defaults | dict(os.environ),
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the host, which ends the ranks
        )


def _stop(running: list[tuple[socket.socket, subprocess.Popen[bytes]]], pid: int) -> None:
    if os.getpid() == pid:
        for control, _ in running:
            control.shutdown(socket.SHUT_WR)
        for control, server in running:
            server.wait()
            control.close()
