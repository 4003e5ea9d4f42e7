"""An mpi4py program that times its calls. Rank 0 prints the seconds for each, as JSON."""

import json
import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
small, large = np.ones((2, 1)), np.ones((2, 2 << 20))


def ping_pong():
    if comm.rank:
        comm.send(comm.recv(source=0), 0)
    else:
        comm.send(1.0, 1)
        comm.recv(source=1)


CALLS = {  # each with its repeats, and the calls that a rank makes in one
    "Barrier": (comm.Barrier, 2000, 1),
    "Allreduce of a float": (lambda: comm.Allreduce(*small), 2000, 1),
    "allreduce of a float": (lambda: comm.allreduce(1.0), 2000, 1),
    "bcast of a float": (lambda: comm.bcast(1.0), 2000, 1),
    "send or recv of a float, in a round trip": (ping_pong, 1000, 2),
    "Allreduce of 16 MiB": (lambda: comm.Allreduce(*large), 10, 1),
}

times = {}
for name, (call, repeats, count) in CALLS.items():
    call()
    comm.Barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    times[name] = (time.perf_counter() - began) / repeats / count
if comm.rank == 0:
    print(json.dumps(times))
