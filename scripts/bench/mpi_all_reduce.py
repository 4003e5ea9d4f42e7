"""One round of mpi4py's all-reduce: prints its seconds into another buffer, and in place."""

import sys
import time

import numpy as np
from mpi4py import MPI

nbytes, repeats = map(int, sys.argv[1:])
world = MPI.COMM_WORLD
x = np.full(nbytes // 4, 0, np.float32)  # zeros stay zeros in place
out = x.copy()


def measure(source):
    for _ in range(3):
        world.Allreduce(source, out)
    world.Barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        world.Allreduce(source, out)
    return world.allreduce(time.perf_counter() - start, MPI.MAX) / repeats


times = measure(x), measure(MPI.IN_PLACE)
if world.rank == 0:
    print(*times)
