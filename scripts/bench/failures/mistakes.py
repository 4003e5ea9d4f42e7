"""Each mistake is a list of calls for each of two devices.

A library's file has a class `Peer(folder)`. Its `prepare(programs)` gives a function that runs them
and returns, for each device of this process, the sum of all that the device received. `LACKS`
there names the kinds of call that it cannot express.
"""

import time
from typing import NamedTuple

import numpy as np

PLANTED = "a planted error"
STALL = 120  # seconds, which is longer than anybody waits


class Call(NamedTuple):
    kind: str
    length: int = 4
    dtype: str = "float32"
    op: str = "sum"
    root: int = 0
    number: int = 1  # names a collective, in the libraries that have a way to

    def input(self, rank):
        return np.full(self.length, self.number * (rank + 1), self.dtype)


SUM, SECOND = Call("all_reduce"), Call("all_reduce", number=2)
SEND, RECEIVE = Call("send"), Call("recv")
MISTAKES = {
    "One device raises": ([SUM], [Call("fail"), SUM]),
    "One skips a collective": ([SUM], []),
    "Different calls": ([SUM], [Call("all_gather")]),
    "Different shapes": ([SUM], [Call("all_reduce", length=8)]),
    "Different dtypes": ([SUM], [Call("all_reduce", dtype="float64")]),
    "Different operators": ([SUM], [Call("all_reduce", op="max")]),
    "Different roots": ([Call("broadcast", root=0)], [Call("broadcast", root=1)]),
    "Both receive first": ([RECEIVE, SEND], [RECEIVE, SEND]),
    "A send is never read": ([SEND], []),
    "Ctrl-C while one is stalled": ([SUM], [Call("stall"), SUM]),
    "Two all-reduces in swapped order": ([SUM, SECOND], [SECOND, SUM]),
}

# Right programs, with what each device must receive. They show that an error comes from a mistake.
BEFOREHAND = ([Call("all_reduce", number=8)],) * 2, [96, 96]
AFTERWARDS = ([Call("all_reduce", number=9)],) * 2, [108, 108]
CONTROLS = [
    (([Call("all_reduce", 8, "float64", "max", number=3)],) * 2, [48, 48]),
    (([Call("all_gather", number=4)],) * 2, [48, 48]),
    (([Call("broadcast", root=1, number=5)],) * 2, [40, 40]),
    (([SUM, SECOND],) * 2, [36, 36]),
    (([SEND, RECEIVE], [RECEIVE, SEND]), [8, 4]),
]


def kinds(programs):
    return {call.kind for program in programs for call in program}


def differ_only_in_data(programs):
    """Whether both make the same single all-reduce, so that a traced program needs no branch."""
    calls = [[call._replace(length=0, dtype="") for call in program] for program in programs]
    return calls[0] == calls[1] and [call.kind for call in calls[0]] == ["all_reduce"]


def stall():
    time.sleep(STALL)


def perform(program, rank, communicate):
    """Run a program call by call. `communicate(call, x)` gives what was received, if anything."""
    total = 0.0
    for call in program:
        if call.kind == "fail":
            raise ValueError(PLANTED)
        if call.kind == "stall":
            stall()
        elif (received := communicate(call, call.input(rank))) is not None:
            total += float(received.sum())
    return total
