"""The plans of collectives that move data. A function's parameters are those of its method.

A device's collectives join arrays, and forget where each member's ended. So each piece travels
behind a head with its size and its datatype's signature.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from pickle import PickleBuffer
from typing import Any, TypeAlias

from . import _buffers
from ._buffers import Block, equal, mixed, one, varied
from ._constants import IN_PLACE
from ._contexts import Context
from ._pickling import pickle
from ._plans import Plan
from ._status import Status
from ._wire import Post

_Piece: TypeAlias = tuple[str, Any]
"""A signature, and bytes."""
_Layout: TypeAlias = Callable[[Any, int, bool], list[Block]]

_HEAD = struct.Struct("Q4s")


def Barrier(comm: Context) -> Plan:
    return Plan("", [("barrier", None, {})])


# Buffers


def Bcast(comm: Context, buf: Any, root: int = 0) -> Plan:
    root = comm.root(root)
    block = one(buf, writes=comm.rank != root)
    sent, filled = ([block], {}) if comm.rank == root else ([], {root: block})
    return _of_buffers(("broadcast", _joined(_pieces(sent)), {"root": root}), root, sent, filled)


def Gather(comm: Context, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan:
    return _gather_buffers(comm, sendbuf, recvbuf, comm.root(root), equal)


def Gatherv(comm: Context, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan:
    return _gather_buffers(comm, sendbuf, recvbuf, comm.root(root), varied)


def Allgather(comm: Context, sendbuf: Any, recvbuf: Any) -> Plan:
    return _gather_buffers(comm, sendbuf, recvbuf, None, equal)


def Allgatherv(comm: Context, sendbuf: Any, recvbuf: Any) -> Plan:
    return _gather_buffers(comm, sendbuf, recvbuf, None, varied)


def Scatter(comm: Context, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan:
    return _scatter_buffers(comm, sendbuf, recvbuf, comm.root(root), equal)


def Scatterv(comm: Context, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan:
    return _scatter_buffers(comm, sendbuf, recvbuf, comm.root(root), varied)


def Alltoall(comm: Context, sendbuf: Any, recvbuf: Any) -> Plan:
    return _exchange_buffers(comm, sendbuf, recvbuf, equal)


def Alltoallv(comm: Context, sendbuf: Any, recvbuf: Any) -> Plan:
    return _exchange_buffers(comm, sendbuf, recvbuf, varied)


def Alltoallw(comm: Context, sendbuf: Any, recvbuf: Any) -> Plan:
    return _exchange_buffers(comm, sendbuf, recvbuf, mixed)


def is_in_place(buffer: Any) -> bool:
    """mpi4py takes `None` for `IN_PLACE` too."""
    return buffer is IN_PLACE or buffer is None


def _gather_buffers(
    comm: Context, sendbuf: Any, recvbuf: Any, root: int | None, layout: _Layout
) -> Plan:
    filled = layout(recvbuf, comm.size, True) if root in (None, comm.rank) else []
    if filled and is_in_place(sendbuf):
        sent = [filled[comm.rank]]
    else:
        sent = [one(sendbuf, writes=False)]
        _buffers.require_apart(sent, filled[comm.rank :])
    return _of_buffers(_gather(_pieces(sent), root), root, sent, dict(enumerate(filled)))


def _scatter_buffers(comm: Context, sendbuf: Any, recvbuf: Any, root: int, layout: _Layout) -> Plan:
    sent = layout(sendbuf, comm.size, False) if comm.rank == root else []
    filled = {} if sent and is_in_place(recvbuf) else {root: one(recvbuf, writes=True)}
    return _of_buffers(_deal(comm, _pieces(sent)), root, sent, filled)


def _exchange_buffers(comm: Context, sendbuf: Any, recvbuf: Any, layout: _Layout) -> Plan:
    sent = filled = layout(recvbuf, comm.size, True)
    if not is_in_place(sendbuf):
        sent = layout(sendbuf, comm.size, False)
        _buffers.require_apart(sent, filled)
    return _of_buffers(_deal(comm, _pieces(sent)), None, sent, dict(enumerate(filled)))


def _of_buffers(post: Post, root: int | None, sent: list[Block], filled: dict[int, Block]) -> Plan:
    """`filled` has a block for each rank from which a piece will come, in their order."""

    def finish(joined: Any, status: Status, call: str) -> None:
        for (sender, block), (signature, data) in zip(filled.items(), _split(joined), strict=False):
            _buffers.fill(block, signature, data, sender, call)
            if len(data) < len(block.data):
                _buffers.complain(
                    f"{call} expects {block} from rank {sender}, which is {len(block.data):,} "
                    f"bytes, and gets only {len(data):,}. Use one count on both sides."
                )

    return Plan(_shown(root), [post], finish, sent, list(filled.values()))


def _pieces(blocks: list[Block]) -> list[_Piece]:
    return [(block.datatype._state.signature, block.data) for block in blocks]


# Objects


def bcast(comm: Context, obj: Any, root: int = 0) -> Plan:
    root = comm.root(root)
    data = _joined(_pickled([obj] if comm.rank == root else []))

    def finish(joined: Any, status: Status, call: str) -> Any:
        return _one_object(data if comm.rank == root else joined, status, call)

    return Plan(_shown(root), [("broadcast", data, {"root": root})], finish)


def gather(comm: Context, sendobj: Any, root: int = 0) -> Plan:
    root = comm.root(root)
    return Plan(_shown(root), [_gather(_pickled([sendobj]), root)], _objects)


def allgather(comm: Context, sendobj: Any) -> Plan:
    return Plan("", [_gather(_pickled([sendobj]), None)], _objects)


def scatter(comm: Context, sendobj: Any, root: int = 0) -> Plan:
    root = comm.root(root)
    pieces = _one_each(comm, sendobj) if comm.rank == root else []
    return Plan(_shown(root), [_deal(comm, pieces)], _one_object)


def alltoall(comm: Context, sendobj: Any) -> Plan:
    return Plan("", [_deal(comm, _one_each(comm, sendobj))], _objects)


def _one_each(comm: Context, items: Any) -> list[_Piece]:
    return _pickled([None] * comm.size if items is None else _buffers.of_length(items, comm.size))


def _pickled(items: Iterable[Any]) -> list[_Piece]:
    return [("", pickle.dumps(item)) for item in items]


def _objects(joined: Any, status: Status, call: str) -> Any:
    return None if joined is None else [pickle.loads(bytes(data)) for _, data in _split(joined)]


def _one_object(joined: Any, status: Status, call: str) -> Any:
    return _objects(joined, status, call)[0]


# What the device does for both


def _gather(pieces: list[_Piece], root: int | None) -> Post:
    data = _joined(pieces)
    return ("all_gather", data, {}) if root is None else ("gather", data, {"root": root})


def _deal(comm: Context, pieces: list[_Piece]) -> Post:
    """A piece to each member, or none at all. Unlike a device's `scatter`, sizes may differ."""
    counts = [_HEAD.size + len(data) for _, data in pieces] or [0] * comm.size
    return "all_to_all", _joined(pieces), {"counts": counts}


def _joined(pieces: Sequence[_Piece]) -> PickleBuffer:
    parts = ((_HEAD.pack(len(data), signature.encode()), data) for signature, data in pieces)
    return PickleBuffer(b"".join(part for pair in parts for part in pair))


def _split(joined: Any) -> Iterator[_Piece]:
    left = memoryview(b"" if joined is None else joined)
    while left:
        size, signature = _HEAD.unpack_from(left)
        yield signature.rstrip(b"\0").decode(), left[_HEAD.size : _HEAD.size + size]
        left = left[_HEAD.size + size :]


def _shown(root: int | None) -> str:
    return "" if root is None else f"root={root}"
