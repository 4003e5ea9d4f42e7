"""The table from what a rank posts to our own calls, and mpi4py's words for their mistakes."""

import contextlib
import functools
import operator
from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any, NamedTuple

import numpy as np

from parallel_device.compat.mpi4py._operators import BUILT_IN
from parallel_device.rules.mesh import Group
from parallel_device.runtime.failures.advice import Advice
from parallel_device.runtime.matching.messages import ANY_TAG, Message
from parallel_device.runtime.operation import Operation
from parallel_device.spmd import collectives, messages
from parallel_device.spmd.group_call import GroupCall
from parallel_device.spmd.operations import startable

ADVICE = Advice(
    all_wait="Ranks must make their calls in an order that fits together. To swap values, or to "
    "pass them round a ring, use sendrecv.",
    send_waits="An ssend always waits for its recv, and any other send may. Use sendrecv, or isend "
    "with a wait after your own recv.",
    unread="Every send needs a recv with the same tag, on the same communicator.",
    unfit="To take a message with any tag, pass tag=MPI.ANY_TAG.",
    forgotten="Keep every request, and wait for it or test it until it has ended.",
    same_calls="All ranks of a communicator must make the same collectives in the same order, with "
    "the same root, operator, datatype and count.",
)


class Prepared(NamedTuple):
    """A call of ours with its arguments, and how its result becomes the rank's answer."""

    call: Callable[[], Any]
    answer: Callable[[Any], Any] = lambda result: result


def prepare(kind: str, data: Any, options: dict[str, Any], over: Group, text: str) -> Prepared:
    """`text` is the script's call. As a label, it makes the members of a collective agree on it."""
    return _TABLE[kind](data, over, text, **options)


def pattern(source: int | None, tag: int | None) -> dict[str, Any]:
    """The arguments of a receive or a probe."""
    return {"source": source, "tag": ANY_TAG if tag is None else tag}


# Messages


def _post_send(
    call: GroupCall, /, data: Any, over: Any, signature: str, to: int, tag: int, synchronous: bool
) -> Operation[None]:
    group, leaves = call.join(over), [np.frombuffer(data, np.uint8)]
    call.options = {"to": to, "tag": tag, "synchronous": synchronous}
    call.checkpoint(leaves)
    value, nbytes = (signature, leaves[0]), len(leaves[0])  # which nothing else refers to
    message = Message(call, group.context, call.rank, group.ranks[to], tag, value, nbytes)
    message.is_synchronous = synchronous
    return call.matcher.send(message)


def _post_recv(call: GroupCall, over: Any, source: int | None, tag: Any) -> Operation[Message]:
    call.join(over)
    return messages.post_receive(call, source, tag, takes=True)


_start_send, _start_recv = startable(_post_send, "send"), startable(_post_recv, "recv")


def _send(data: Any, over: Group, text: str, **options: Any) -> Prepared:
    return Prepared(functools.partial(_start_send, data, over, **options))


def _recv(data: None, over: Group, text: str, **options: Any) -> Prepared:
    def answer(message: Message) -> tuple[int, object, str, PickleBuffer]:
        signature, array = message.value
        return over.positions[message.source], message.tag, signature, PickleBuffer(array)

    return Prepared(functools.partial(_start_recv, over, **pattern(**options)), answer)


# Collectives


def _barrier(data: None, over: Any, text: str) -> Prepared:
    label = text.capitalize()  # mpi4py's two spellings are one call
    return Prepared(functools.partial(collectives.barrier, over=over, label=label))


def _on_arrays(
    collective: Callable[..., Any],
    data: Any,
    over: Group,
    text: str,
    dtype: str = "B",
    op: str | None = None,
    **options: Any,
) -> Prepared:
    """Bytes go in, and bytes come out. `op` is the name of a ufunc."""
    if op is not None:
        options["op"] = getattr(np, op)
    x = np.frombuffer(data, dtype)
    call = functools.partial(collective, x, over=over, label=text, **options)
    if collective is collectives.broadcast and len(x):
        return Prepared(call, lambda result: None)  # the root has it
    return Prepared(call, lambda y: None if y is None else PickleBuffer(y.view(np.uint8)))


def _as_a_list(
    collective: Callable[..., Any],
    value: Any,
    over: Group,
    text: str,
    op: str | None = None,
    **options: Any,
) -> Prepared:
    """The members' values in order, for the rank to fold. `op` may fold some beforehand."""
    join = operator.concat if op is None else functools.partial(_join, BUILT_IN[op].on_objects)
    return Prepared(functools.partial(collective, [value], join, over=over, label=text, **options))


def _exscan(value: Any, over: Group, text: str) -> Prepared:
    scan = _as_a_list(collectives.scan, value, over, text)
    return Prepared(scan.call, lambda values: values[:-1])


def _join(fold: Callable[[Any, Any], Any], earlier: list[Any], later: list[Any]) -> list[Any]:
    if len(earlier) == 1 and bytes not in (type(earlier[0]), type(later[0])):  # no pickles
        # What goes wrong here is left to the rank, where the script can catch it.
        with contextlib.suppress(Exception), np.errstate(all="raise"):
            return [fold(earlier[0], later[0])]
    return earlier + later


_REDUCTIONS = collectives.all_reduce, collectives.reduce, collectives.scan
_ON_ARRAYS: tuple[Callable[..., Any], ...] = (
    *_REDUCTIONS,
    collectives.reduce_scatter,
    collectives.broadcast,
    collectives.gather,
    collectives.all_gather,
    collectives.all_to_all,
)
_TABLE: dict[str, Callable[..., Prepared]] = {
    "send": _send,
    "recv": _recv,
    "barrier": _barrier,
    "exscan as a list": _exscan,
    **{f"{each.__name__} as a list": functools.partial(_as_a_list, each) for each in _REDUCTIONS},
    **{each.__name__: functools.partial(_on_arrays, each) for each in _ON_ARRAYS},
}
