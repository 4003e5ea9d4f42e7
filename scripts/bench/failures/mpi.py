"""mpi4py on MPICH, with its default of turning errors into exceptions."""

import link
import numpy as np
from mpi4py import MPI

from failures.mistakes import perform

world = MPI.COMM_WORLD


class Peer:
    def __init__(self, folder):
        world.Barrier()
        link.unlink_shared_memory()

    def prepare(self, programs):
        return lambda: [perform(programs[world.rank], world.rank, communicate)]


def communicate(call, x):
    out = np.concatenate([x, x]) if call.kind == "all_gather" else x.copy()
    match call.kind:
        case "all_reduce":
            world.Allreduce(x, out, getattr(MPI, call.op.upper()))
        case "all_gather":
            world.Allgather(x, out)
        case "broadcast":
            world.Bcast(out, call.root)
        case "send":
            return world.Send(x, 1 - world.rank)
        case "recv":
            world.Recv(out, 1 - world.rank)
    return out
