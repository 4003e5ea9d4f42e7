"""The plans of messages between two ranks. A function's parameters are those of its method.

A device gives a message as its source, its tag, the signature of its datatype, and its bytes.
"""

import operator
import warnings
from dataclasses import replace
from pickle import PickleBuffer
from typing import Any

import numpy as np

from . import _buffers, rc
from ._buffers import PICKLE, Block
from ._constants import ANY_SOURCE, ANY_TAG, PROC_NULL, error
from ._contexts import Context, checked_tag
from ._link import link
from ._pickling import pickle
from ._plans import Finish, Plan
from ._status import Status, checked_status

NO_MESSAGE = PROC_NULL, ANY_TAG, "", b""


def Send(comm: Context, buf: Any, dest: int, tag: int = 0) -> Plan:
    if comm.dest(dest) == PROC_NULL:
        return Plan("", [])
    block = _buffers.one(buf, writes=False)
    return _sending(comm, block.datatype._state.signature, block.data, dest, tag, [block])


def send(comm: Context, obj: Any, dest: int, tag: int = 0) -> Plan:
    if comm.dest(dest) == PROC_NULL:
        return Plan("", [])
    return _sending(comm, PICKLE, pickle.dumps(obj), dest, tag, [])


def Ssend(comm: Context, buf: Any, dest: int, tag: int = 0) -> Plan:
    return _synchronous(Send(comm, buf, dest, tag))


def ssend(comm: Context, obj: Any, dest: int, tag: int = 0) -> Plan:
    return _synchronous(send(comm, obj, dest, tag))


def Recv(
    comm: Context,
    buf: Any,
    source: int = ANY_SOURCE,
    tag: int = ANY_TAG,
    status: Status | None = None,
) -> Plan:
    blocks = [] if comm.source(source) == PROC_NULL else [_buffers.one(buf, writes=True)]
    plan = _receiving(comm, source, tag, status, into_buffer(blocks))
    plan.filled = blocks
    return plan


def recv(
    comm: Context,
    buf: Any = None,
    source: int = ANY_SOURCE,
    tag: int = ANY_TAG,
    status: Status | None = None,
) -> Plan:
    if buf is not None:
        warnings.warn("the 'buf' argument is deprecated", UserWarning, stacklevel=3)
    return _receiving(comm, source, tag, status, as_object(_room(buf)))


def irecv(comm: Context, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Plan:
    """As in mpi4py, the message must fit a buffer that is made before its size is known."""
    room = _room(rc.irecv_bufsz if buf is None else buf)
    return _receiving(comm, source, tag, None, as_object(room))


def Sendrecv(
    comm: Context,
    sendbuf: Any,
    dest: int,
    sendtag: int = 0,
    recvbuf: Any = None,
    source: int = ANY_SOURCE,
    recvtag: int = ANY_TAG,
    status: Status | None = None,
) -> Plan:
    return _both(Send(comm, sendbuf, dest, sendtag), Recv(comm, recvbuf, source, recvtag, status))


def Sendrecv_replace(
    comm: Context,
    buf: Any,
    dest: int,
    sendtag: int = 0,
    source: int = ANY_SOURCE,
    recvtag: int = ANY_TAG,
    status: Status | None = None,
) -> Plan:
    return Sendrecv(comm, buf, dest, sendtag, buf, source, recvtag, status)


def sendrecv(
    comm: Context,
    sendobj: Any,
    dest: int,
    sendtag: int = 0,
    recvbuf: Any = None,
    source: int = ANY_SOURCE,
    recvtag: int = ANY_TAG,
    status: Status | None = None,
) -> Plan:
    return _both(send(comm, sendobj, dest, sendtag), recv(comm, recvbuf, source, recvtag, status))


def probe(
    comm: Context, source: int, tag: int, status: Status | None, name: str, block: bool
) -> Status | None:
    """The status of the message that a receive would take, if there is one."""
    plan = _receiving(comm, source, tag, status, into_buffer([]))
    found = PROC_NULL, ANY_TAG, 0
    if plan.posts:
        [(_, _, options)] = plan.posts
        found = link.ask("probe", comm.number, block, options, call=f"{name}({plan.options})")
    if found is None:
        return None
    status = plan.status or Status()
    status.source, status.tag, status.count = found
    return status


def take(comm: Context, found: Status, name: str) -> Any:
    """The message that `probe` has found, so that no other receive can have it."""
    plan = _receiving(comm, found.source, found.tag, None, lambda message, status, call: message)
    return plan.perform(comm, name) or NO_MESSAGE


def into_buffer(blocks: list[Block]) -> Finish:
    """How a message ends in one block, or that of PROC_NULL in none."""

    def finish(message: Any, status: Status, call: str) -> None:
        signature, data = _opened(message, status)
        for block in blocks:
            _buffers.fill(block, signature, data, status.source, call)

    return finish


def as_object(room: int | None) -> Finish:
    """How a message ends as an object, whose pickle may have up to `room` bytes."""

    def finish(message: Any, status: Status, call: str) -> Any:
        signature, data = _opened(message, status)
        _buffers.require_same_type(signature, PICKLE, len(data), status.source, call)
        if room is not None and len(data) > room:
            raise error(
                "ERR_TRUNCATE",
                f"in {call}, rank {status.source} has sent a pickle of {len(data):,} bytes, but "
                f"there is room for {room:,}. Pass a larger size as buf, or use recv without one.",
            )
        return pickle.loads(bytes(data)) if len(data) else None

    return finish


def _opened(message: Any, status: Status) -> tuple[str, Any]:
    status.source, status.tag, signature, data = message or NO_MESSAGE
    status.count, status.cancelled = len(data), False
    return signature, data


def _room(buf: Any) -> int | None:
    if buf is None or isinstance(buf, int):
        return buf
    return operator.index(buf) if isinstance(buf, np.integer) else memoryview(buf).nbytes


def _sending(
    comm: Context, signature: str, data: Any, dest: int, tag: int, sent: list[Block]
) -> Plan:
    dest, tag = comm.dest(dest), checked_tag(tag)
    post = (
        "send",
        PickleBuffer(data),
        {"signature": signature, "to": dest, "tag": tag, "synchronous": False},
    )
    return Plan(f"dest={dest}, tag={tag}", [post], sent=sent)


def _synchronous(plan: Plan) -> Plan:
    for _, _, options in plan.posts:
        options["synchronous"] = True
    return plan


def _receiving(comm: Context, source: int, tag: int, status: Status | None, finish: Finish) -> Plan:
    source, tag = comm.source(source), checked_tag(tag, may_be_any=True)
    status = checked_status(status)
    if source == PROC_NULL:
        return Plan("", [], finish, status=status)
    options = {"source": None if source < 0 else source, "tag": None if tag < 0 else tag}
    text = f"source={'ANY_SOURCE' if source < 0 else source}, tag={'ANY_TAG' if tag < 0 else tag}"
    return Plan(text, [("recv", None, options)], finish, status=status)


def _both(sending: Plan, receiving: Plan) -> Plan:
    options = sending.options.replace("tag", "sendtag"), receiving.options.replace("tag", "recvtag")
    text, posts = ", ".join(filter(None, options)), sending.posts + receiving.posts
    return replace(receiving, options=text, posts=posts, sent=sending.sent)
