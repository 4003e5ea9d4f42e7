"""mpi4py on MPICH, with buffers that are allocated once."""

import link
import numpy as np
from mpi4py import MPI
from network import gradients

from peers.cases import CUTS, update, weights
from peers.ways import in_ranks

CANNOT = {"dispatch": "its ranks run by themselves, with no host to dispatch from"}
world = MPI.COMM_WORLD


class Peer:
    def __init__(self, devices, folder):
        world.Barrier()
        link.unlink_shared_memory()

    def each(self, fn):
        return [fn(world.rank)]

    def barrier(self, rank):
        world.Barrier()

    def all_reduce(self, case):
        x, total = case.input(world.rank), case.input(world.rank)
        yield self._fill("another buffer", world.Allreduce, x, np.empty_like(x))
        yield self._fill("in place", world.Allreduce, MPI.IN_PLACE, total)

    def all_gather(self, case):
        out = np.empty(case.length, np.float32)
        yield self._fill("Allgather", world.Allgather, case.input(world.rank), out)

    def all_to_all(self, case):
        x = case.input(world.rank)
        yield self._fill("Alltoall", world.Alltoall, x, np.empty_like(x))

    def tree(self, case):
        leaves = case.input(world.rank)
        flat = np.concatenate(leaves)
        views = [flat[cut] for cut in CUTS]

        def call():
            world.Allreduce(MPI.IN_PLACE, np.concatenate(leaves, out=flat))
            return views

        yield in_ranks(self, "mpi", "one bucket", lambda rank: call)

    def training(self, case):
        start, batch = weights(), case.input(world.rank)

        def step():
            total = gradients(start, *batch)
            for leaf in total:
                world.Allreduce(MPI.IN_PLACE, leaf)
            return update(start, total)

        yield in_ranks(self, "mpi", "in place", lambda rank: step)

    def _fill(self, name, collective, source, out):
        def call():
            collective(source, out)
            return out

        return in_ranks(self, "mpi", name, lambda rank: call)
