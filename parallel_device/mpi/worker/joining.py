"""How a rank that the launcher has started becomes one of the host's workers."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import socket
import sys
from typing import Any, NoReturn

from parallel_device.mpi.invitation import COMPLAINT, UNREACHABLE, Invitation, launcher_variables
from parallel_device.mpi.wire.channel import Channel

_CONNECT_SECONDS = 20.0


def join(world: Any) -> Channel:
    """Connect this rank to the host. Every rank calls it, once MPI has started."""
    from mpi4py import MPI

    _unlink_shared_memory(world)
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        _complain("this MPI does not grant MPI_THREAD_MULTIPLE. Use a build of it that does.")
    invitation = _read_invitation(world)
    _undo_what_mpi_set()
    # A child process that found the launcher's variables would take itself for this rank.
    for name in launcher_variables():
        del os.environ[name]
    os.environ.update(invitation["variables"])
    try:
        connection = _connect(invitation["address"])
        channel = Channel(connection, bytes.fromhex(invitation["secret"]), is_host=False)
    except OSError as error:
        _complain(f"{socket.gethostname()} {UNREACHABLE} ({error})")
    connection.settimeout(None)
    channel.send(world.rank, world.size)
    return channel


def _unlink_shared_memory(world: Any) -> None:
    """MPICH removes its files only in a clean exit. Once all have mapped them, none is needed."""
    world.Barrier()
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for path in re.findall(rb" (/dev/shm/mpich_\w+)\n", maps.read()):
            with contextlib.suppress(OSError):  # a sibling was first
                os.unlink(path)


def _read_invitation(world: Any) -> Invitation:
    line = world.bcast(sys.stdin.readline() if world.rank == 0 else None)
    # srun gives every rank a copy of its input, and so of the secret.
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if not line.strip():
        _complain("the launcher did not pass its standard input on to rank 0, as it must.")
    invitation: Invitation = json.loads(line)
    return invitation


def _undo_what_mpi_set() -> None:
    """What compiled code sets is missing from `os.environ`, but child processes inherit it."""
    table = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    for entry in list(itertools.takewhile(bool, (table[i] for i in itertools.count()))):
        name, _, value = entry.partition(b"=")
        if name not in os.environb:
            os.unsetenv(name)
        elif value != os.environb[name]:
            os.putenv(name, os.environb[name])


def _connect(address: str | tuple[str, int]) -> socket.socket:
    if not isinstance(address, str):
        return socket.create_connection((address[0], address[1]), _CONNECT_SECONDS)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except ConnectionRefusedError:  # the host was killed, and could not tidy up
        os.unlink(address)
        os.rmdir(os.path.dirname(address))
        raise
    return connection


def _complain(text: str) -> NoReturn:
    try:
        os.write(2, f"{COMPLAINT}{text}\n".encode())  # in one piece, among other ranks' lines
    finally:
        os._exit(1)
