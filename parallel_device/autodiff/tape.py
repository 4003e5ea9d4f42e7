"""One derivative in the making, as a graph of autograd's nodes. Only this file knows its insides.

autograd orders a backward pass by each device's own graph, and skips what the result does not use.
Devices' graphs differ, so a tape links its junctions into a chain: each runs, and in reverse order.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from autograd import tracer
from autograd.core import VJPNode, backward_pass
from autograd.extend import defvjp, primitive
from autograd.tracer import getval, isbox

from parallel_device.rules.leaves import NUMBERS, DeviceLocal, Leaf, UnfitLeafError

Transpose: TypeAlias = Callable[[list[Leaf]], Sequence[Leaf]]
"""From the cotangents of some results to those of their inputs."""

CONSTANT = "If no gradient should flow there, pass autograd.tracer.getval(...) of it."


class _Levels:
    """Numbers for traces, in which an inner one must be higher than those around it.

    autograd's own counter goes down again when any thread ends a trace. This one only goes up.
    """

    def __init__(self, top: int) -> None:
        self._lock = threading.Lock()
        self.top = top  # guarded by the lock

    def take(self) -> int:
        with self._lock:
            self.top += 1
            return self.top

    @contextlib.contextmanager
    def new_trace(self) -> Iterator[int]:
        yield self.take()


def _refuse(box: object) -> NoReturn:
    raise UnfitLeafError(
        "is being differentiated, and its gradient would be lost here. Gradients cross devices "
        "only as the x of a differentiable collective, inside parallel_device.autodiff's grad "
        f"or vjp. {CONSTANT}"
    )


# autograd's own `grad` may be nested with ours, so both must draw from one counter.
_levels = tracer.trace_stack = _Levels(tracer.trace_stack.top)
# Whatever takes plain data (messages, variables, options) asks a `DeviceLocal` for its value.
DeviceLocal.register(tracer.Box)
tracer.Box._here = _refuse


class Tape:
    """The record of one call of a differentiated function. It belongs to one thread."""

    def __init__(self) -> None:
        self._level = _levels.take()
        self._last = VJPNode.new_root()

    def traces(self, leaf: Leaf) -> bool:
        """Whether this is the innermost derivative that `leaf` takes part in."""
        return bool(isbox(leaf) and leaf._trace == self._level)

    def peel(self, leaf: Leaf) -> Leaf:
        """`leaf` as the derivatives around this one see it."""
        return leaf._value if self.traces(leaf) else leaf

    def junction(
        self, inputs: Sequence[Leaf], results: Sequence[Leaf], transpose: Transpose
    ) -> list[Leaf]:
        """Trace `results` as made from `inputs`. `transpose` gets zeros for the unused ones."""
        traced = [index for index, leaf in enumerate(inputs) if self.traces(leaf)]
        likes = [blank(result) for result in results]
        arrived: dict[int, Leaf] = {}

        # The cotangents travel in `arrived`. The zeros along the edges only fix the order.
        def arrive(index: int, cotangent: Leaf) -> list[Leaf]:
            arrived[index] = cotangent
            return [0.0]

        def leave(_: float) -> list[Leaf]:
            given = transpose([cast(arrived.pop(i, like), like) for i, like in enumerate(likes)])
            return [0.0, *(given[index] for index in traced)]

        self._last = node = _node([self._last, *(inputs[index]._node for index in traced)], leave)
        return [
            tracer.new_box(result, self._level, _node([node], functools.partial(arrive, index)))
            for index, result in enumerate(results)
        ]

    def pull_back(self, outputs: Sequence[Leaf], cotangents: Sequence[Leaf]) -> None:
        """Run every junction's transpose, the last first."""
        traced = [index for index, leaf in enumerate(outputs) if self.traces(leaf)]
        parents = [self._last, *(outputs[index]._node for index in traced)]
        backward_pass(0.0, _node(parents, lambda _: [0.0, *(cotangents[i] for i in traced)]))


def _node(parents: list[Any], vjp: Callable[[Any], list[Leaf]]) -> Any:
    node = VJPNode.new_root()
    node.parents, node.vjp = parents, vjp
    return node


def blank(leaf: Leaf) -> Leaf:
    """Zeros of a leaf's kind, dtype and shape, which take no memory."""
    value = getval(leaf)
    if isinstance(value, np.ndarray):
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)
    return type(value)(0)


def _cast(value: Leaf, like: Leaf) -> Leaf:
    """`value` in the kind and dtype of `like`. Promotion may have widened it on one device only."""
    if type(like) in NUMBERS or isinstance(like, np.generic):
        return type(like)(value)
    return np.asarray(value, like.dtype)


def _add_rows(rows: Leaf, places: Leaf, length: int) -> Leaf:
    """`length` rows of zeros, with each of `rows` added at its place."""
    total = np.zeros((length, *rows.shape[1:]), rows.dtype)
    np.add.at(total, places, rows)
    return total


cast = primitive(_cast)
defvjp(cast, lambda _, value, like: functools.partial(cast, like=blank(value)))
add_rows = primitive(_add_rows)
defvjp(add_rows, lambda _, rows, places, length: lambda cotangent: cotangent[places])
