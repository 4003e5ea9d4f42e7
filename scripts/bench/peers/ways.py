"""A way is one spelling of a measure. A contender may offer several, and races with its fastest.

Each contender's file has a class `Peer(devices, folder)`, with a method for each measure that
takes the case and yields ways. `CANNOT` there gives the reason for each measure that it lacks.
"""

from collections.abc import Callable
from typing import NamedTuple

from harness import timed


class Way(NamedTuple):
    column: str
    name: str
    results: Callable  # runs it once, and gives the result on each device of this process
    seconds: Callable  # takes the numbers of calls to warm up with and to time; one call's time


def from_host(column, name, call, unpack=list):
    """A way that is timed by the caller, dispatch included."""

    def seconds(warm_ups, repeats):
        for _ in range(warm_ups):
            call()
        return timed(call, repeats)()

    return Way(column, name, lambda: unpack(call()), seconds)


def in_ranks(ranks, column, name, prepare):
    """A way that is timed inside running ranks, by the slowest.

    `prepare(rank)` gives that rank's call. `ranks.each(fn)` gives `fn(rank)` for the ranks of
    this process, and `ranks.barrier(rank)` waits for all.
    """
    calls = dict(ranks.each(lambda rank: (rank, prepare(rank))))

    def seconds(warm_ups, repeats):
        def measure(rank):
            for _ in range(warm_ups):
                calls[rank]()
            ranks.barrier(rank)
            return timed(calls[rank], repeats)()

        return max(ranks.each(measure))

    return Way(column, name, lambda: ranks.each(lambda rank: calls[rank]()), seconds)
