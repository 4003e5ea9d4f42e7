"""The child's side of `processes.Job`. It runs in the peers' environments too."""

import os
import re
import sys
from multiprocessing.connection import Client
from pathlib import Path


def arguments():
    """The peer's name, the number of devices, a folder that the ranks share, and the rest."""
    peer, devices, folder, *rest = sys.argv[1:]
    return peer, int(devices), folder, *rest


def rank():
    return int(os.environ.get("PMI_RANK", os.environ["RANK"]))


def connect(folder):
    connection = Client(os.path.join(folder, "socket"))
    connection.send(rank())
    return connection


def unlink_shared_memory():
    """Once all ranks have mapped MPICH's files, remove their names, which a kill would leave."""
    if (maps := Path("/proc/self/maps")).exists():
        for name in re.findall(r"/dev/shm/\S+$", maps.read_text(), re.MULTILINE):
            Path(name).unlink(missing_ok=True)
