"""Small, correct mpi4py programs. Each rank saves what they all give it, in the folder argv[1]."""

import array
import copy
import json
import operator
import pickle
import sys
import warnings
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
from mpi4py import MPI
from mpi4py.util import dtlib

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
after, before, last = (rank + 1) % size, (rank - 1) % size, size - 1
counts = [other + 1 for other in range(size)]
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def ramp(length, dtype="d"):
    return (np.arange(length) + 10 * rank + 1).astype(dtype)


def blank(length, dtype="d"):
    return np.full(length, -7).astype(dtype)


def fields(status, datatype=MPI.BYTE):
    return status.Get_source(), status.tag, status.Get_count(datatype), status.Is_cancelled()


def both_ways(name, make):
    """The buffers after a collective, and after its started form. `make` gives its arguments."""
    for started in False, True:
        arguments, shown = make()
        if started:
            getattr(comm, "I" + name.lower())(*arguments).Wait()
        else:
            assert getattr(comm, name)(*arguments) is None
        yield shown


def refusals(*calls):
    for call in calls:
        try:
            call()
        except MPI.Exception as error:
            yield error.Get_error_class(), isinstance(error, RuntimeError)
        except Exception as error:
            yield type(error).__name__
        else:
            raise AssertionError(f"line {call.__code__.co_firstlineno} raised nothing")


class Point:
    def __init__(self, x):
        self.x = x

    def __add__(self, other):
        return Point(self.x + other.x)


# Basics


@program
def surroundings():
    yield __name__, comm.rank, comm.size, MPI.COMM_SELF.rank, MPI.COMM_SELF.size
    yield comm.name, MPI.COMM_SELF.Get_name(), comm.Is_intra(), comm.is_inter, comm.is_topo
    yield MPI.Is_initialized(), MPI.Is_finalized(), MPI.Is_thread_main()
    yield MPI.Query_thread() >= MPI.THREAD_SERIALIZED, MPI.Get_processor_name()
    yield MPI.Wtime() <= MPI.Wtime(), MPI.Wtick() > 0, MPI.Comm.Get_parent() == MPI.COMM_NULL
    yield bool(MPI.COMM_NULL), bool(comm), comm.Get_attr(MPI.TAG_UB) >= 32767


@program
def handles():
    class Mine(MPI.Intracomm):
        def total(self, x):
            return self.allreduce(x)

    mine = Mine(comm)
    yield mine == comm, mine is comm, mine.total(1), MPI.Comm() == MPI.COMM_NULL
    constants = comm, MPI.SUM, MPI.DOUBLE, MPI.GROUP_EMPTY, MPI.REQUEST_NULL, MPI.IN_PLACE
    yield [pickle.loads(pickle.dumps(each)) is each for each in constants]
    yield copy.deepcopy({"comm": comm})["comm"] is comm


@program
def duplicates_keep_messages_apart():
    twin = comm.Dup()
    sends = [comm.isend("world", after), twin.isend("twin", after)]
    yield twin.recv(), comm.recv(), twin.Compare(comm), comm.Compare(comm), twin.name
    MPI.Request.waitall(sends)
    twin.Free()
    yield twin == MPI.COMM_NULL


@program
def splits():
    half = comm.Split(rank % 2, -rank)
    yield half.rank, half.size, half.allgather(rank), half.bcast(rank, half.size - 1)
    quarter = half.Split(half.rank // 2)
    yield quarter.allreduce(rank), comm.Compare(comm.Split(0, -rank))
    some = comm.Split(MPI.UNDEFINED if rank == 0 else 1)
    yield some == MPI.COMM_NULL or some.allgather(rank)
    yield comm.Split_type(MPI.COMM_TYPE_SHARED, -rank).allgather(rank)


@program
def communicators_made_in_different_numbers():
    half = comm.Split(rank % 2)
    extra = [half.Dup() for _ in range(rank % 2 * 3)]
    whole = comm.Dup()
    sends = [each.isend(number, each.rank) for number, each in enumerate([*extra, whole])]
    yield [each.recv() for each in [whole, *extra]]
    MPI.Request.Waitall(sends)


@program
def datatypes():
    for code in "?bhilqBHILQfdgFDG":
        own = dtlib.from_numpy_dtype(code)
        yield MPI._typedict[code].size, own.Get_extent(), str(dtlib.to_numpy_dtype(own))
        own.Commit().Free()
    yield [MPI._typedict[code].Get_name() for code in ("i4", "f8", "u1", "c16", "S1", "b1")]
    yield [(each.size, each.extent) for each in (MPI.DOUBLE_INT, MPI.TWOINT, MPI.CHAR, MPI.WCHAR)]
    yield MPI.BOOL == MPI.C_BOOL, MPI.LONG == MPI.INT64_T, MPI.INT.is_predefined


# Messages


@program
def objects_round_a_ring():
    for value in None, 2**70, {"a": [1, (2,)]}, Fraction(rank, 3), ramp(3), "é" * 50_000:
        yield comm.sendrecv(value, after, source=before)
    yield comm.sendrecv(Point(rank), after).x


@program
def a_chain_of_blocking_calls():
    for send in comm.send, comm.ssend:
        token = comm.recv(source=before, tag=5) if rank else []
        if rank < last:
            send([*token, rank], dest=after, tag=5)
        yield token
    for send in comm.Send, comm.Ssend:
        data = ramp(100_000)
        if rank:
            comm.Recv(data, before)
        if rank < last:
            send(data, after)
        yield data.sum()


@program
def statuses():
    status, room = MPI.Status(), blank(8, "i")
    comm.Sendrecv(ramp(rank % 4 + 1, "i"), after, 40 + rank, room, status=status)
    yield room, fields(status), fields(status, MPI.INT), fields(status, MPI.DOUBLE)
    comm.sendrecv("x", after, 9, status=status)
    yield fields(status), fields(MPI.Status()), fields(MPI.Status(status))


@program
def buffer_specifications():
    data = ramp(6, "i")
    for spec in (
        *([data, MPI.INT], (data, "i"), [data, 4], [data, 4, MPI.INT], [data, (2, 3), MPI.INT]),
        *([data, 2, 3, "i"], [data, (None, 4)], [data, 8, MPI.BYTE], [None, 0, MPI.INT]),
    ):
        room = blank(9, "i")
        comm.Sendrecv(spec, after, 0, [room, 7, 1, MPI.INT], before)
        yield room


@program
def kinds_of_buffer():
    pairs = [
        (b"abc", bytearray(4)),
        (array.array("h", [rank, 2]), array.array("h", [0, 0])),
        (np.asfortranarray(ramp(6).reshape(2, 3)), blank(6)),
        (np.float32(rank), np.zeros((), "f")),
        (memoryview(ramp(2, "l")), blank(4, "l")[1:3]),
        (ramp(0), blank(0)),
    ]
    for sent, room in pairs:
        comm.Sendrecv(sent, after, recvbuf=room)
        yield room


@program
def replacing():
    data = ramp(3)
    comm.Sendrecv_replace(data, after, source=before)
    yield data.copy()
    comm.Isendrecv_replace(data, after, source=before).Wait()
    room = blank(3)
    comm.Isendrecv(data, after, 3, room, before, 3).Wait()
    yield data, room


@program
def tags_pick_and_keep_order():
    sends = [comm.isend((tag, n), after, tag) for n in range(2) for tag in (1, 2, 3)]
    yield [comm.recv(source=before, tag=tag) for tag in (3, 1, MPI.ANY_TAG, 3, 2, MPI.ANY_TAG)]
    yield MPI.Request.waitall(sends)


@program
def any_source():
    sending, status = comm.isend(rank**2, 0, rank), MPI.Status()
    if rank == 0:
        yield sorted((comm.recv(status=status), *fields(status)) for _ in range(size))
    sending.wait()


@program
def nobody():
    status, room = MPI.Status(), blank(2)
    comm.Send(room, MPI.PROC_NULL)
    yield comm.recv(source=MPI.PROC_NULL, status=status), fields(status)
    yield comm.Irecv(room, MPI.PROC_NULL).Wait(), comm.Iprobe(MPI.PROC_NULL), room
    up, down = after if rank < last else MPI.PROC_NULL, before if rank else MPI.PROC_NULL
    comm.Sendrecv(ramp(2), up, 0, room, down, status=status)
    yield room, fields(status), comm.sendrecv(1, up, source=down)


@program
def probes():
    status = MPI.Status()
    yield comm.Iprobe(tag=77), comm.iprobe(before, 77)
    sending = comm.Issend(ramp(rank + 2), after, 6)
    yield comm.Probe(before, 6, status), fields(status)
    while not comm.iprobe(status=status):
        pass
    room = blank(status.Get_count(MPI.DOUBLE))
    comm.Recv(room, status.source, status.tag)
    yield room, sending.Wait()


@program
def matched_probes():
    sends = [comm.isend("first", after), comm.Isend(ramp(2), after), comm.isend("third", after)]
    first, room = comm.mprobe(before), blank(2)
    while (second := comm.Improbe(before)) is None:
        pass
    yield comm.recv(source=before), second.Recv(room), room, first.recv(), bool(first)
    yield comm.mprobe(MPI.PROC_NULL) == MPI.MESSAGE_NO_PROC, MPI.Request.Waitall(sends)


@program
def a_synchronous_send_waits_for_its_receive():
    sending = comm.issend("x", after)
    yield [sending.test() for _ in range(3)]
    comm.barrier()
    yield comm.recv(source=before), sending.wait(), bool(sending)


@program
def buffered_and_ready_sends():
    MPI.Attach_buffer(bytearray(10_000))
    comm.bsend("one", after)
    comm.Ibsend(ramp(2), after).Wait()
    room = blank(2)
    yield comm.recv(source=before), comm.Recv(room, before), room.copy()
    MPI.Detach_buffer()
    receiving = comm.Irecv(room, before)
    comm.Barrier()
    comm.Rsend(-ramp(2), after)
    yield receiving.Wait(), room


@program
def waiting_for_all():
    rooms, statuses = [blank(2) for _ in range(size)], []
    receives = [comm.Irecv(room, other, 1) for other, room in enumerate(rooms)]
    data = ramp(2)
    sends = [comm.Isend(data, other, 1) for other in range(size)]
    yield MPI.Request.Waitall(receives, statuses), rooms, list(map(fields, statuses))
    while not MPI.Request.Testall(sends):
        pass
    yield any(sends + receives), MPI.Request.testall(sends)


@program
def waiting_for_any_or_some():
    Request = MPI.Request
    takers = [
        lambda requests: [Request.waitany(requests)],
        lambda requests: [Request.testany(requests)[::2]],
        lambda requests: zip(*Request.waitsome(requests), strict=True),
        lambda requests: zip(*Request.testsome(requests), strict=True),
    ]
    for tag, take in enumerate(takers):
        receives = [Request(), *(comm.irecv(source=other, tag=tag) for other in range(size))]
        sends, found = [comm.isend(rank, other, tag) for other in range(size)], set()
        while any(receives):
            found.update(take(receives))
        yield sorted(found - {(MPI.UNDEFINED, None)}), Request.waitall(sends)
    yield Request.Waitany(receives), Request.Testany([]), Request.Waitsome(receives)


@program
def looking_without_ending():
    receiving, status = comm.irecv(source=before), MPI.Status()
    comm.send("seen twice", after)
    while not receiving.Get_status(status):
        pass
    yield fields(status), bool(receiving), receiving.wait(), receiving.wait()


@program
def cancelling_and_freeing():
    room, status = blank(2), MPI.Status()
    receiving = comm.Irecv(room, tag=99)
    receiving.Cancel()
    yield receiving.Wait(status), status.Is_cancelled(), room
    sending = comm.isend("on its own", after)
    sending.Free()
    yield bool(sending), comm.recv(source=before)


# Collectives


@program
def object_collectives():
    mine = {"rank": rank}
    yield comm.bcast(mine, root=last), comm.bcast(mine) is mine, comm.barrier()
    yield comm.gather("x" * rank, root=last), comm.allgather([rank] * rank)
    yield comm.scatter(([other] * other for other in range(size)) if rank == 0 else None)
    yield comm.alltoall([(rank, other) for other in range(size)])


@program
def object_reductions():
    for value in rank + 1, 0.5 * rank, [rank], "ab"[rank % 2], ramp(2), Counter([rank % 2]), 2**80:
        yield comm.allreduce(value), comm.reduce(value, root=last)
        yield comm.scan(value), comm.exscan(value)
    yield comm.allreduce(Point(rank)).x, comm.allreduce(rank or ramp(2)), comm.allreduce(True)


@program
def operators_on_objects():
    for op in MPI.PROD, MPI.MAX, MPI.MIN, MPI.LAND, MPI.LOR, MPI.LXOR, MPI.BAND, MPI.BOR, MPI.BXOR:
        yield comm.allreduce(rank + 2, op), comm.scan(rank, op), op(6, 3)
    for op in MPI.MINLOC, MPI.MAXLOC:
        yield comm.allreduce((rank // 2, -rank), op)
    yield comm.allreduce({rank}, operator.or_), comm.reduce(rank, lambda a, b: f"{a}{b}")


@program
def broadcasts():
    def make():
        data = ramp(5, "F")
        return ([data, 3], last), data

    yield from both_ways("Bcast", make)
    yield from both_ways("Barrier", lambda: ((), None))


@program
def gathers():
    def make(in_place, *root):
        room = ramp(2 * size, "h")
        is_root = root in ((), (rank,))
        sent = MPI.IN_PLACE if in_place and is_root else -ramp(2, "h")
        return (sent, room if is_root else None, *root), room

    for in_place in False, True:
        yield from both_ways("Gather", lambda in_place=in_place: make(in_place, last))
        yield from both_ways("Allgather", lambda in_place=in_place: make(in_place))


@program
def gathers_of_varied_lengths():
    backwards = [(size + 1) * (last - other) for other in range(size)]
    for layout in [counts], [(counts, backwards)], [counts, size, MPI.DOUBLE], [counts, None, "d"]:

        def make(layout=layout):
            room = blank(size * (size + 1))
            return (ramp(rank + 1), [room, *layout]), room

        yield from both_ways("Gatherv", make)
        yield from both_ways("Allgatherv", make)


@program
def scatters():
    def make(sent, length):
        room = blank(length)
        return (sent if rank == 0 else None, room), room

    yield from both_ways("Scatter", lambda: make(ramp(2 * size), 2))
    yield from both_ways("Scatterv", lambda: make([ramp(30), np.array(counts), 5, "d"], rank + 1))
    yield from both_ways("Scatterv", lambda: make(ramp(size + 1), 1 + (rank == 0)))
    room = blank(1)
    comm.Scatter(ramp(size), room if rank else MPI.IN_PLACE)
    yield room


@program
def all_to_alls():
    room = ramp(2 * size)
    comm.Alltoall(MPI.IN_PLACE, room)
    yield room

    def make(sent, received):
        room = blank(size * size)
        return ([ramp(size * size), *sent], [room, *received]), room

    yield from both_ways("Alltoall", lambda: make([MPI.DOUBLE], [size]))
    yield from both_ways("Alltoallv", lambda: make([counts], [rank + 1]))
    spec = [([1] * size, range(0, 8 * size, 8)), [MPI.DOUBLE] * size]
    yield from both_ways("Alltoallw", lambda: make(spec, spec))


@program
def reductions_of_every_type():
    numbers = MPI.SUM, MPI.PROD, MPI.MAX, MPI.MIN
    logic, bits = (MPI.LAND, MPI.LOR, MPI.LXOR), (MPI.BAND, MPI.BOR, MPI.BXOR)
    for codes, ops in ("hiqBIL", numbers + logic + bits), ("fdg", numbers), ("FD", numbers[:2]):
        for code in codes:
            for op in ops:
                room = blank(3, code)
                comm.Allreduce((ramp(3, "i") % 3).astype(code), room, op)
                yield room
    letters = np.array(["ab"[rank % 2]], "S1")
    yield comm.Allreduce(MPI.IN_PLACE, letters, MPI.MAX), letters
    for op in logic:
        room = np.array([rank == 0, True, False])
        comm.Allreduce(MPI.IN_PLACE, room, op)
        yield room


@program
def reductions_and_scans():
    def make(in_place, *more):
        room = 2 * ramp(3, "l")
        return (MPI.IN_PLACE if in_place else ramp(3, "l"), room, MPI.SUM, *more), room

    for in_place in False, True:
        yield from both_ways("Allreduce", lambda in_place=in_place: make(in_place))
        yield from both_ways("Scan", lambda in_place=in_place: make(in_place))
        exscans = list(both_ways("Exscan", lambda in_place=in_place: make(in_place)))
        yield rank and exscans  # the first rank's is undefined
        yield from both_ways("Reduce", lambda at=in_place and rank == last: make(at, last))


@program
def scattered_reductions():
    def make(sent, length, *more):
        room = blank(length)
        return (ramp(sent), room, *more), room

    yield from both_ways("Reduce_scatter_block", lambda: make(2 * size, 2))
    yield from both_ways("Reduce_scatter", lambda: make(sum(counts), rank + 1, counts, MPI.MAX))
    yield from both_ways("Reduce_scatter", lambda: make(sum(counts), rank + 1))
    room = ramp(sum(counts))
    comm.Reduce_scatter(MPI.IN_PLACE, room, counts)
    yield room[: rank + 1]


@program
def locations():
    for code, datatype in ("d", MPI.DOUBLE_INT), ("i", MPI.TWOINT), ("h", MPI.SHORT_INT):
        pairs = np.array([(rank // 2, -rank), (-rank, rank)], np.dtype(f"{code},i", align=True))
        for op in MPI.MINLOC, MPI.MAXLOC:
            room = np.zeros_like(pairs)
            comm.Allreduce([pairs, datatype], [room, datatype], op)
            yield room


@program
def an_operator_that_does_not_commute():
    def multiply(first, second, datatype):
        a, b = (np.frombuffer(x, dtlib.to_numpy_dtype(datatype)) for x in (first, second))
        b[:] = (a.reshape(2, 2) @ b.reshape(2, 2)).ravel()

    op = MPI.Op.Create(multiply, commute=False)
    for name in "Reduce", "Scan":
        room = blank(4, "l")
        getattr(comm, name)(ramp(4, "l"), room, op)
        yield room
    room = ramp(4, "l")
    op.Reduce_local(ramp(4, "l") + 1, room)
    yield room, op.Is_commutative(), op.Free(), bool(op)


@program
def collectives_that_overlap():
    total, data, room = blank(2), ramp(2), blank(size)
    requests = [comm.Iallreduce(ramp(2), total), comm.Ibcast(data, last), comm.Ibarrier()]
    comm.Allgather(ramp(1), room)
    for request in reversed(requests):
        while not request.Test():
            pass
    yield total, data, room


# Topology


@program
def groups():
    world = comm.Get_group()
    odd, tail = world.Range_excl([(0, last, 2)]), world.Incl(range(last, size // 2 - 1, -1))
    Group = MPI.Group
    for group in odd, Group.Union(odd, tail), Group.Intersection(tail, odd), world.Excl([0]):
        yield group.size, group.rank, group.Translate_ranks(None, world), group.Compare(tail)
    yield (
        Group.Translate_ranks(world, [0, last, MPI.PROC_NULL], tail),
        Group.Difference(odd, odd).size,
    )
    made = comm.Create(tail)
    yield made == MPI.COMM_NULL or made.allgather(rank)
    if odd.rank != MPI.UNDEFINED:
        yield comm.Create_group(odd).allgather(rank)
    early = rank % 2 and comm.Ibarrier()
    yield comm.Create_group(world).size, (early or comm.Ibarrier()).Wait()


@program
def grids():
    grid = comm.Create_cart(MPI.Compute_dims(size, 2), [True, False])
    yield grid.topo, grid.ndim, grid.topology, grid.inoutedges, type(grid.Dup()).__name__
    yield [grid.Shift(axis, by) for axis in (0, 1) for by in (-1, 0, 1, 3)]
    yield grid.Get_coords(last), grid.Get_cart_rank([-1, 0]), grid.Dup().coords
    for remain in [True, False], [False, True]:
        line = grid.Sub(remain)
        yield line.topo, line.allgather(rank)
    yield comm.Create_cart([1]) == MPI.COMM_NULL, comm.Cart_map([1])


@program
def dimensions():
    yield [MPI.Compute_dims(nodes, axes) for nodes in range(1, 400) for axes in (2, 3, 4)]
    yield MPI.Compute_dims(24, [0, 3, 0]), MPI.Compute_dims(6, [2, 3])


# Bad input, which a program may catch


@program
def bad_ranks_and_tags():
    yield from refusals(
        lambda: comm.send(1, size),
        lambda: comm.isend(1, MPI.ANY_SOURCE),
        lambda: comm.recv(source=size),
        lambda: comm.send(1, 0, tag=-1),
        lambda: comm.irecv(tag=-5),
        lambda: comm.send(1, 0, tag=2**31),
        lambda: comm.send(1, "0"),
        lambda: comm.Iprobe(size),
        lambda: comm.Irecv(blank(1), 0, 0, MPI.Status()),
        lambda: comm.recv(status="status"),
        lambda: comm.bcast(1, root=size),
        lambda: comm.Bcast(blank(1), root=-1),
        lambda: comm.Reduce(ramp(1), blank(1), root=size),
    )
    yield comm.allreduce(1)


@program
def bad_buffers():
    frozen, data = blank(2), ramp(2)
    frozen.flags.writeable = False
    yield from refusals(
        lambda: comm.Recv(frozen, 0),
        lambda: comm.Irecv(b"bytes", 0),
        lambda: comm.Send(ramp(4)[::2], 0),
        lambda: comm.Send([1, 2, 3], 0),
        lambda: comm.Send("text", 0),
        lambda: comm.Send(None, 0),
        lambda: comm.Send([data], 0),
        lambda: comm.Send(np.zeros(2, object), 0),
        lambda: comm.Send(np.zeros(2, ">d"), 0),
        lambda: comm.Send(np.zeros(2, "U3"), 0),
        lambda: comm.Send([data, -1], 0),
        lambda: comm.Send([data, 1, 5, "d"], 0),
        lambda: comm.Send([b"odd", MPI.INT], 0),
        lambda: comm.Allreduce(data, data),
        lambda: comm.Allreduce(data, blank(3)),
        lambda: comm.Allreduce(data, blank(2, "f")),
        lambda: comm.Allreduce(data, blank(2), MPI.BAND),
        lambda: comm.Allreduce(data, blank(2), max),
        lambda: comm.Allgatherv(data, [blank(99), [2] * (size + 1)]),
        lambda: comm.alltoall([1] * (size + 1)),
        lambda: comm.send(lambda: 0, 0),
    )
    yield comm.allreduce(1)


@program
def messages_that_are_too_long():
    sends = [comm.Isend(ramp(9), after, tag) for tag in range(3)]
    sends.append(comm.isend("x" * 40_000, after, 3))
    yield from refusals(
        lambda: comm.Recv(blank(2), before, 0),
        lambda: comm.Irecv(blank(2), before, 1).Wait(),
        lambda: MPI.Request.Waitall([comm.Irecv(blank(2), before, 2)]),
        lambda: comm.irecv(source=before, tag=3).wait(),
    )
    yield MPI.Request.Waitall(sends)


@program
def bad_handles():
    group, freed = comm.Get_group(), comm.Dup()
    freed.Free()
    with warnings.catch_warnings(action="error"):
        yield from refusals(
            lambda: freed.Barrier(),
            lambda: MPI.COMM_NULL.rank,
            lambda: MPI.Comm(comm).Free(),
            lambda: MPI.SUM.Free(),
            lambda: MPI.Request().Cancel(),
            lambda: pickle.dumps(MPI.COMM_SELF.Dup()),
            lambda: hash(comm),
            lambda: group.Incl([size]),
            lambda: group.Range_incl([(0, 0, 0)]),
            lambda: comm.Create_cart([size + 1]),
            lambda: MPI.Cartcomm(comm),
            lambda: MPI.Compute_dims(7, [2, 0]),
            lambda: comm.recv(bytearray(9), MPI.PROC_NULL),
            lambda: MPI.Init(),
        )


def plain(value):
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.tolist()}"
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    return repr(value)


if __name__ == "__main__":
    results = {}
    for name, function in PROGRAMS.items():
        results[name] = [plain(value) for value in function()]
        comm.Barrier()  # or a wildcard could take a message of the next program
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(results))
