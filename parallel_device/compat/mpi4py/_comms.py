"""Communicators: their tables of calls, and the ways to make new ones."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NoReturn, Self

from . import _buffers, _environment, _failures, _grids, _messages, _movements, _reductions
from . import _constants as c
from ._constants import PROC_NULL, UNDEFINED, error, integer
from ._contexts import LARGEST_TAG, Context
from ._creation import agree, made
from ._groups import Group, ranks_of
from ._handles import Handle, checked, predefine
from ._link import link
from ._methods import blocking, both, buffered, probing, starting
from ._uncovered import ATTRIBUTES, lacks, refusal
from ._wire import SELF, WORLD

_COLLECTIVES = """Allgather Allgatherv Allreduce Alltoall Alltoallv Alltoallw Barrier Bcast Gather
    Gatherv Reduce Reduce_scatter Reduce_scatter_block Scatter Scatterv"""


@lacks(
    ATTRIBUTES,
    """Ack_failed Agree Attach_buffer Call_errhandler Create_errhandler Detach_buffer Disconnect
    Dup_with_info Flush_buffer Get_errhandler Get_failed Get_info Iagree Idup Idup_with_info
    Iflush_buffer Is_revoked Ishrink Join Revoke Set_info Shrink info""",
    *(f"{name}_init" for name in f"Bsend Precv Psend Recv Rsend Send Ssend {_COLLECTIVES}".split()),
)
class Comm(Handle[Context], error_class="ERR_COMM"):
    Send, Isend = both(_messages.Send)
    Ssend, Issend = both(_messages.Ssend)
    Rsend, Irsend = blocking(_messages.Send, "Rsend"), starting(_messages.Send, "Irsend")
    Bsend, Ibsend = buffered(_messages.Send, "Bsend")
    Recv, Irecv = both(_messages.Recv)
    Sendrecv, Isendrecv = both(_messages.Sendrecv)
    Sendrecv_replace, Isendrecv_replace = both(_messages.Sendrecv_replace)
    send, isend = both(_messages.send)
    ssend, issend = both(_messages.ssend)
    bsend, ibsend = buffered(_messages.send, "bsend")
    recv, irecv = blocking(_messages.recv), starting(_messages.irecv, "irecv")
    sendrecv = blocking(_messages.sendrecv)

    Probe, Iprobe = probing("Probe", block=True), probing("Iprobe", block=False)
    probe, iprobe = probing("probe", block=True), probing("iprobe", block=False)
    Mprobe, Improbe = probing("Mprobe", True, takes=True), probing("Improbe", False, takes=True)
    mprobe, improbe = probing("mprobe", True, takes=True), probing("improbe", False, takes=True)

    Barrier, Ibarrier = both(_movements.Barrier)
    Bcast, Ibcast = both(_movements.Bcast)
    Gather, Igather = both(_movements.Gather)
    Gatherv, Igatherv = both(_movements.Gatherv)
    Scatter, Iscatter = both(_movements.Scatter)
    Scatterv, Iscatterv = both(_movements.Scatterv)
    Allgather, Iallgather = both(_movements.Allgather)
    Allgatherv, Iallgatherv = both(_movements.Allgatherv)
    Alltoall, Ialltoall = both(_movements.Alltoall)
    Alltoallv, Ialltoallv = both(_movements.Alltoallv)
    Alltoallw, Ialltoallw = both(_movements.Alltoallw)
    Reduce, Ireduce = both(_reductions.Reduce)
    Allreduce, Iallreduce = both(_reductions.Allreduce)
    Reduce_scatter, Ireduce_scatter = both(_reductions.Reduce_scatter)
    Reduce_scatter_block, Ireduce_scatter_block = both(_reductions.Reduce_scatter_block)

    barrier = blocking(_movements.Barrier, "barrier")
    bcast = blocking(_movements.bcast)
    gather, allgather = blocking(_movements.gather), blocking(_movements.allgather)
    scatter, alltoall = blocking(_movements.scatter), blocking(_movements.alltoall)
    reduce, allreduce = blocking(_reductions.reduce), blocking(_reductions.allreduce)

    @property
    def _context(self) -> Context:
        _environment.require_running()
        context = self._state
        if context.is_freed:
            raise error("ERR_COMM", "this Comm has been freed, through a copy of it.")
        return context

    def Get_size(self) -> int:
        return self._context.size

    def Get_rank(self) -> int:
        return self._context.rank

    def Get_group(self) -> Group:
        return Group._with(self._context.ranks)

    def Get_name(self) -> str:
        return self._context.name

    def Set_name(self, name: str) -> None:
        self._context.name = name

    def Get_topology(self) -> int:
        return UNDEFINED if self._context.dims is None else c.CART

    def Is_intra(self) -> bool:
        return bool(self._context)

    def Is_inter(self) -> bool:
        return not self.Is_intra()

    @classmethod
    def Get_parent(cls) -> "Comm":
        return COMM_NULL

    def Get_attr(self, keyval: int) -> int:
        if keyval != c.TAG_UB:
            raise refusal("MPI.Comm.Get_attr of anything but TAG_UB")
        return LARGEST_TAG

    def Set_errhandler(self, errhandler: int) -> None:
        if errhandler != c.ERRORS_RETURN:
            raise refusal("MPI.Comm.Set_errhandler of anything but ERRORS_RETURN")

    def Compare(self, comm: "Comm") -> int:
        members = self.Get_group().Compare(checked(comm, Comm, "comm").Get_group())
        return c.CONGRUENT if members == c.IDENT and self != comm else members

    def Abort(self, errorcode: int = 0) -> NoReturn:
        handled = sys.exception()
        cause = None if handled is None else _failures.record_of(handled)
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        link.ask("abort", integer(errorcode), cause, call=f"Abort({errorcode})")
        raise AssertionError("the device answers no Abort")

    def Clone(self) -> Self:
        return self.Dup()

    def Dup(self, info: None = None) -> Self:
        old = self._context
        return self._of(made(old.ranks, agree(old, "Dup")[0], "Dup", old.dims, old.periods))

    def Create(self, group: Group) -> "Comm":
        ranks = self._part(group)
        return self._plain_kind._of(made(ranks, agree(self._context, "Create")[0], "Create"))

    def Split(self, color: int = 0, key: int = 0) -> "Comm":
        return self._plain_kind._of(self._split("Split", integer(color), integer(key)))

    def Split_type(self, split_type: int, key: int = 0, info: None = c.INFO_NULL) -> "Comm":
        if split_type not in (c.COMM_TYPE_SHARED, UNDEFINED):
            raise refusal("MPI.Comm.Split_type by anything but COMM_TYPE_SHARED")
        color = UNDEFINED if split_type == UNDEFINED else link.job["node"]
        return self._plain_kind._of(self._split("Split_type", color, integer(key)))

    def Free(self) -> None:
        context = self._context
        super().Free()
        context.is_freed = True
        link.ask("free", context.number)

    def free(self) -> None:
        if not _environment.Is_finalized():
            super().free()

    @property
    def _plain_kind(self) -> type["Comm"]:
        """The class of a part of it, which has no topology."""
        return Intracomm if isinstance(self, Topocomm) else type(self)

    def _part(self, group: Group) -> tuple[int, ...]:
        ranks = ranks_of(group)
        if not set(ranks) <= set(self._context.ranks):
            raise error("ERR_GROUP", "the group has members that the communicator has not.")
        return ranks

    def _split(self, name: str, color: int, key: int, *grid: list[int]) -> Context | None:
        old = self._context
        identity, choices = agree(old, name, (color, key))
        places = [place for place, (other, _) in enumerate(choices) if other == color != UNDEFINED]
        places.sort(key=choices.__getitem__)
        return made(tuple(old.ranks[place] for place in places), identity, name, *grid)

    size, rank, group = property(Get_size), property(Get_rank), property(Get_group)
    name, topology = property(Get_name, Set_name), property(Get_topology)
    is_intra, is_inter = property(Is_intra), property(Is_inter)
    is_topo = property(lambda self: self.topology != UNDEFINED)


@lacks(
    """Accept Connect Create_dist_graph Create_dist_graph_adjacent Create_from_group Create_graph
    Create_intercomm Exscan_init Graph_map Scan_init Spawn Spawn_multiple"""
)
class Intracomm(Comm):
    Scan, Iscan = both(_reductions.Scan)
    Exscan, Iexscan = both(_reductions.Exscan)
    scan, exscan = blocking(_reductions.scan), blocking(_reductions.exscan)

    def Create_group(self, group: Group, tag: int = 0) -> Comm:
        """Only the members of `group` call it."""
        meeting = made(self._part(group), -1 - self._context.identity, "group")
        if meeting is None:
            return self._plain_kind._of(None)
        identity, _ = agree(meeting, "Create_group", options=f"tag={tag}")
        link.ask("free", meeting.number)
        return self._plain_kind._of(made(meeting.ranks, identity, "Create_group"))

    def Create_cart(
        self, dims: Sequence[int], periods: Any = None, reorder: bool = False
    ) -> "Cartcomm":
        old = self._context
        dims, periods = _grids.checked_grid(dims, periods, old.size)
        identity, _ = agree(old, "Create_cart", options=f"dims={dims}, periods={periods}")
        ranks = old.ranks[: math.prod(dims)]
        return Cartcomm._of(made(ranks, identity, "Create_cart", dims, periods))

    def Cart_map(self, dims: Sequence[int], periods: Any = None) -> int:
        dims, _ = _grids.checked_grid(dims, periods, self.Get_size())
        return self.Get_rank() if self.Get_rank() < math.prod(dims) else UNDEFINED


@lacks(
    "neighbor_allgather neighbor_alltoall",
    *(
        f"Neighbor_{name} Ineighbor_{name} Neighbor_{name}_init"
        for name in ("allgather", "allgatherv", "alltoall", "alltoallv", "alltoallw")
    ),
)
class Topocomm(Intracomm):
    def __new__(cls, comm: Comm | None = None) -> Self:
        copy = super().__new__(cls, comm)
        if copy and not copy.is_topo:
            raise TypeError("expecting a Cartesian communicator")
        return copy

    @property
    def inedges(self) -> list[int]:
        grid = Cartcomm(self)
        return [rank for axis in range(grid.Get_dim()) for rank in grid.Shift(axis, 1)]

    outedges = inedges
    inoutedges = property(lambda self: (self.inedges, self.outedges))
    indegree = outdegree = property(lambda self: len(self.inedges))
    degrees = property(lambda self: (self.indegree, self.outdegree))


class Cartcomm(Topocomm):
    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        context = self._context
        dims = list(context.dims or ())
        return dims, list(context.periods), _grids.coordinates(context.rank, dims)

    def Get_dim(self) -> int:
        return len(self._context.periods)

    def Get_coords(self, rank: int) -> list[int]:
        return _grids.coordinates(self._context.member(rank), self.Get_topo()[0])

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        dims, periods, _ = self.Get_topo()
        rank = _grids.rank_at(_buffers.integers(coords, len(dims)), dims, periods)
        if rank == PROC_NULL:
            raise error("ERR_ARG", f"coords={list(coords)} lie outside dims={dims}.")
        return rank

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        dims, periods, own = self.Get_topo()
        direction, disp = integer(direction), integer(disp)
        if not 0 <= direction < len(dims):
            raise error("ERR_ARG", f"direction={direction} is no axis of dims={dims}.")

        def neighbour(offset: int) -> int:
            coords = [place + offset * (axis == direction) for axis, place in enumerate(own)]
            return _grids.rank_at(coords, dims, periods)

        return neighbour(-disp), neighbour(disp)

    def Sub(self, remain_dims: Sequence[bool]) -> Self:
        dims, periods, own = self.Get_topo()
        remains = _buffers.of_length(remain_dims, len(dims))
        corner = [0 if stays else place for stays, place in zip(remains, own, strict=True)]
        grid = (list(itertools.compress(each, remains)) for each in (dims, periods))
        return self._of(self._split("Sub", _grids.rank_at(corner, dims, periods), 0, *grid))

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims = property(lambda self: self.topo[0])
    periods = property(lambda self: self.topo[1])
    coords = property(lambda self: self.topo[2])


COMM_NULL = predefine("COMM_NULL", Comm())
_WORLD, _SELF = predefine("COMM_WORLD", Intracomm()), predefine("COMM_SELF", Intracomm())


def join_the_world() -> None:
    """Give the two communicators that every rank starts with their members."""
    rank, size = link.job["rank"], link.job["size"]
    _WORLD._held = Context(tuple(range(size)), rank, WORLD, "MPI_COMM_WORLD", number=WORLD)
    _SELF._held = Context((rank,), 0, SELF, "MPI_COMM_SELF", number=SELF)
