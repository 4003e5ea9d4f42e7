"""The calls that `bench_mpi` times, in our form and in mpi4py's.

As a program under `mpiexec`, it times mpi4py's form of the case that it is given, and prints the
seconds. Both run one solver, the example's, and differ only in how they communicate.
"""

import runpy
import sys
import time
from functools import cache, partial
from pathlib import Path

import numpy as np

import parallel_device as pdev

MIB = 1 << 20
ITERATIONS = 100


@cache
def solver():
    return runpy.run_path(Path(__file__).parents[1] / "examples" / "conjugate_gradient.py")


def round_trip(rank, send, receive, value):
    if rank:
        send(receive(0), 0)
    else:
        send(value, 1)
        receive(1)


def solving(system, unknowns, rank, size, dot, neighbours):
    """One rank's share of a fixed number of iterations, which are too few to converge."""
    side = round(unknowns**0.5)
    b = np.array_split(solver()["make_sources"](side, side), size)[rank]
    if system == "diagonal":
        diagonal = np.array_split(np.geomspace(1, 1e6, side * side).reshape(side, side), size)[rank]
        multiply = partial(np.multiply, diagonal)
    else:
        multiply = partial(solver()["laplacian"], neighbours=neighbours)
    return partial(solver()["solve"], multiply, b, ITERATIONS, dot=dot)


def serial(system, unknowns):
    return solving(system, unknowns, 0, 1, np.vdot, lambda band: (0, 0))


def ours(name, size):
    rank, x = pdev.rank(), np.ones(size // 8)
    if name in ("diagonal", "poisson"):
        return solving(name, size, rank, 2, solver()["dot"], solver()["neighbours"])
    return {
        "float": partial(pdev.all_reduce, 1.0 + rank),
        "message of a float": partial(round_trip, rank, pdev.send, pdev.recv, 1.0),
        "message of an array": partial(round_trip, rank, pdev.send, pdev.recv, x),
        "all-reduce": partial(pdev.all_reduce, x),
        "all-reduce with `out=`": partial(pdev.all_reduce, x, out=x.copy()),
        "all-gather": partial(pdev.all_gather, x),
        "broadcast": partial(pdev.broadcast, x),
        "all-to-all": partial(pdev.all_to_all, x),
    }[name]


def theirs(world, name, size):
    def dot(a, b):
        total[0] = np.vdot(a, b)
        world.Allreduce(MPI.IN_PLACE, total)
        return total.item()

    def neighbours(band):
        world.Sendrecv(band[0 if rank else -1], 1 - rank, recvbuf=edges[1 - rank])
        return edges

    def receive(source):
        return world.recv(source=source)

    rank, x, total = world.rank, np.ones(size // 8), np.zeros(1)
    if name in ("diagonal", "poisson"):
        edges = np.zeros((2, round(size**0.5)))
        return solving(name, size, rank, 2, dot, neighbours)
    out = np.tile(x, 2 if name == "all-gather" else 1)
    return {
        "float": partial(world.allreduce, 1.0),
        "message of a float": partial(round_trip, rank, world.send, receive, 1.0),
        "message of an array": partial(round_trip, rank, world.send, receive, x),
        "all-reduce": partial(world.Allreduce, x, out),
        "all-reduce with `out=`": partial(world.Allreduce, x, out),
        "all-gather": partial(world.Allgather, x, out),
        "broadcast": partial(world.Bcast, x),
        "all-to-all": partial(world.Alltoall, x, out),
    }[name]


def measure(call, repeats, largest):
    """The slower rank's seconds for one call. `largest` is a collective."""
    for _ in range(2):
        call()
    largest(0.0)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return largest((time.perf_counter() - start) / repeats)


def measure_ours(name, size, repeats):
    return measure(ours(name, size), repeats, partial(pdev.all_reduce, op="max"))


if __name__ == "__main__":
    import mpi4py

    mpi4py.rc.thread_level = "single"  # its quickest
    from mpi4py import MPI

    name, size, repeats = sys.argv[1], *map(int, sys.argv[2:])
    world = MPI.COMM_WORLD
    seconds = measure(theirs(world, name, size), repeats, partial(world.allreduce, op=MPI.MAX))
    if world.rank == 0:
        print(seconds)
