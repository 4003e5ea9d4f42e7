"""How a rank that the launcher has started becomes one of the host's workers."""

import contextlib
import json
import os
import re
import socket
import sys
from typing import Any

from parallel_device.mpi.wire.channel import Channel

_CONNECT_SECONDS = 20.0


def join(world: Any) -> Channel:
    """Connect this rank to the host. Every rank calls it, once MPI has started."""
    from mpi4py import MPI

    _unlink_shared_memory(world)
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        sys.exit("parallel-device: this MPI does not grant MPI_THREAD_MULTIPLE")
    return _connect(world)


def _unlink_shared_memory(world: Any) -> None:
    """MPICH removes its files only in a clean exit. Once all have mapped them, none is needed."""
    world.Barrier()
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for path in re.findall(rb" (/dev/shm/mpich_\w+)\n", maps.read()):
            with contextlib.suppress(OSError):  # a sibling was first
                os.unlink(path)


def _connect(world: Any) -> Channel:
    line = world.bcast(sys.stdin.readline() if world.rank == 0 else None)
    if not line.strip():
        sys.exit("parallel-device: the launcher did not pass its standard input on to rank 0")
    invitation = json.loads(line)
    address = invitation["address"]
    if isinstance(address, str):
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(address)
        except ConnectionRefusedError:  # the host was killed, and could not tidy up
            os.unlink(address)
            os.rmdir(os.path.dirname(address))
            raise
    else:
        connection = socket.create_connection((address[0], address[1]), _CONNECT_SECONDS)
    channel = Channel(connection, bytes.fromhex(invitation["secret"]), is_host=False)
    connection.settimeout(None)
    channel.send(world.rank, world.size)
    return channel
