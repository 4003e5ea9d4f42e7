"""The plans of reductions. A function's parameters are those of its method.

A device folds buffers with a ufunc where it can. Otherwise it gives the rank a list of the
members' values, since only here are the script's functions and classes.
"""

import functools
from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

import numpy as np

from . import _buffers, _movements
from ._buffers import Block, one
from ._contexts import Context
from ._handles import checked
from ._movements import is_in_place
from ._operators import BUILT_IN, SUM, Op, require_alike
from ._pickling import pickle
from ._plans import Plan
from ._status import Status

# Buffers


def Reduce(comm: Context, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> Plan:
    root = comm.root(root)
    if comm.rank != root:
        return _of_buffers("reduce", one(sendbuf, writes=False), None, op, root=root)
    return _of_buffers("reduce", *_pair(sendbuf, recvbuf), op, root=root)


def Allreduce(comm: Context, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Plan:
    return _of_buffers("all_reduce", *_pair(sendbuf, recvbuf), op)


def Scan(comm: Context, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Plan:
    return _of_buffers("scan", *_pair(sendbuf, recvbuf), op)


def Exscan(comm: Context, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Plan:
    return _of_buffers("exscan", *_pair(sendbuf, recvbuf), op)


def Reduce_scatter_block(comm: Context, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Plan:
    blocks = _buffers.equal(recvbuf if is_in_place(sendbuf) else sendbuf, comm.size, False)
    filled = one(recvbuf, writes=True)
    if is_in_place(sendbuf):
        filled = _buffers.equal(recvbuf, comm.size, True)[0]
    sent = Block(np.concatenate([block.data for block in blocks]), blocks[0].datatype)
    require_alike(sent, filled, comm.size)
    plan = _scattering(comm, sent, filled, [len(filled.elements)] * comm.size, op)
    plan.sent = blocks
    return plan


def Reduce_scatter(
    comm: Context, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM
) -> Plan:
    filled = one(recvbuf, writes=True)
    sent = filled if is_in_place(sendbuf) else one(sendbuf, writes=False)
    if recvcounts is None and sent is not filled:
        asking = _movements.allgather(comm, len(filled.elements))
        recvcounts = asking.perform(comm, "Reduce_scatter")
    counts = _buffers.integers(recvcounts, comm.size)
    if len(sent.elements) != sum(counts) or min(counts) < 0:
        raise ValueError(f"mismatch in send count {len(sent.elements)} and sum(counts) {counts}")
    own = Block(sent.data[: counts[comm.rank] * sent.datatype.extent], sent.datatype)
    filled = own if sent is filled else filled
    require_alike(own, filled)
    return _scattering(comm, sent, filled, counts, op)


def _pair(sendbuf: Any, recvbuf: Any) -> tuple[Block, Block]:
    filled = one(recvbuf, writes=True)
    if is_in_place(sendbuf):
        return filled, filled
    sent = one(sendbuf, writes=False)
    require_alike(sent, filled)
    _buffers.require_apart([sent], [filled])
    return sent, filled


def _scattering(comm: Context, sent: Block, filled: Block, counts: list[int], op: Op) -> Plan:
    if len(set(counts)) == 1 and checked(op, Op, "op")._state.for_device:
        return _of_buffers("reduce_scatter", sent, filled, op)
    start = sum(counts[: comm.rank]) * sent.datatype.extent
    plan = _of_buffers("all_reduce", sent, filled, op, start)
    plan.options += f", recvcounts={counts}"
    return plan


def _of_buffers(
    kind: str, sent: Block, filled: Block | None, op: Op, start: int = 0, **options: Any
) -> Plan:
    """`filled` gets the result, from its byte `start` on."""
    operator, datatype = checked(op, Op, "op")._state, sent.datatype
    operator.require_fit(sent)
    text = f"{sent}, {_shown(operator.name, options)}"
    ufunc = None if kind == "exscan" else operator.for_device
    if ufunc:
        options |= {"op": ufunc, "dtype": datatype._state.number.char}
        post: Any = kind, PickleBuffer(sent.data.data), options
    else:
        post = f"{kind} as a list", sent.data.tobytes(), options

    def fold(total: Block, value: bytes) -> Block:
        second = Block(np.frombuffer(value, np.uint8).copy(), datatype)
        operator.fold_into(total, second)
        return second

    def finish(result: Any, status: Status, call: str) -> None:
        if filled is None or not len(result):
            return
        if not ufunc:
            first = Block(np.frombuffer(result[0], np.uint8).copy(), datatype)
            result = functools.reduce(fold, result[1:], first).data
        filled.data.data[:] = memoryview(result)[start : start + len(filled.data)]

    return Plan(text, [post], finish, [sent], [] if filled is None else [filled])


# Objects


def reduce(comm: Context, sendobj: Any, op: Any = SUM, root: int = 0) -> Plan:
    return _of_objects("reduce", sendobj, op, root=comm.root(root))


def allreduce(comm: Context, sendobj: Any, op: Any = SUM) -> Plan:
    return _of_objects("all_reduce", sendobj, op)


def scan(comm: Context, sendobj: Any, op: Any = SUM) -> Plan:
    return _of_objects("scan", sendobj, op)


def exscan(comm: Context, sendobj: Any, op: Any = SUM) -> Plan:
    return _of_objects("exscan", sendobj, op)


def _of_objects(kind: str, value: Any, op: Callable[[Any, Any], Any], **options: Any) -> Plan:
    """Numbers and arrays go as they are, so that a device can fold them and keep the list short."""
    name = op._held.name if isinstance(op, Op) and op._held else "its own"
    text = _shown(name, options)
    if name in BUILT_IN and kind != "exscan":
        options["op"] = name

    def finish(values: Any, status: Status, call: str) -> Any:
        if not values:
            return None
        return functools.reduce(op, [pickle.loads(x) if type(x) is bytes else x for x in values])

    data = value if _is_plain(value) else bytes(pickle.dumps(value))
    return Plan(text, [(f"{kind} as a list", data, options)], finish)


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is np.ndarray or (isinstance(value, np.generic) and kind.__module__ == "numpy"):
        return value.dtype.kind in "biufc" and value.dtype.metadata is None
    return kind in (bool, int, float, complex)


def _shown(op: str, options: dict[str, Any]) -> str:
    return f"op={op}, root={options['root']}" if options else f"op={op}"
