"""`map` and `map_reduce`: a row-wise function over chunks of host arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from device_thread import checks
from device_thread.errors import Cancelled, InvalidArgumentError
from parallel_device.host.core import Core
from parallel_device.host.map.feed import Feed
from parallel_device.host.map.results import Chunk, ChunkResults, Rows
from parallel_device.host.progress import progress_bar
from parallel_device.host.tensors.tensor import ParallelTensor, localized
from parallel_device.rules import trees
from parallel_device.rules.leaves import Array, UnfitLeafError, as_leaf, describe, read_only
from parallel_device.runtime.call import Call, current_member
from parallel_device.runtime.failures import outcomes
from parallel_device.runtime.step import Restriction
from parallel_device.runtime.tracing.tracer import UNTRACED, tracer_of

CHUNK_BYTES = 1 << 20
"""Of the widest input. Larger chunks leave the cache, and smaller ones fight for the GIL."""
MIN_CHUNKS = 64
"""So that short inputs keep every device busy. It cannot depend on how many there are."""


class Chunks:
    """The inputs of a map, and where they are cut. That depends on the data alone."""

    def __init__(self, call: str, arrays: Sequence[Any], chunk_rows: int | None) -> None:
        leaves, self._structure = trees.flatten_arrays(tuple(arrays))
        if not leaves:
            raise InvalidArgumentError(f"{call} needs at least one array after the function")
        self.inputs: list[Array] = []
        try:
            for leaf in leaves:
                self.inputs.append(_with_rows(leaf))
                if len(self.inputs[-1]) != len(self.inputs[0]):
                    raise UnfitLeafError(
                        f"has {len(self.inputs.pop())} rows, but {self.name(0)} has "
                        f"{len(self.inputs[0])}. All arrays must have the same number of rows. "
                        "To give every chunk a whole array, let the function capture it."
                    )
        except UnfitLeafError as unfit:
            where = self.name(len(self.inputs))
            raise InvalidArgumentError(f"in {call}, {where} {unfit}") from None
        self.rows = len(self.inputs[0])
        if chunk_rows is None:
            widest = max(x.itemsize * math.prod(x.shape[1:]) for x in self.inputs)
            chunk_rows = max(1, min(CHUNK_BYTES // max(1, widest), self.rows // MIN_CHUNKS))
        self._size = checks.integer(chunk_rows, "chunk_rows", least=1)
        # No rows make one empty chunk, from which the result takes its form.
        self.count = max(1, -(-self.rows // self._size))

    def name(self, index: int) -> str:
        """What messages call an input."""
        return trees.path("arrays", self._structure, index)

    def bounds(self, index: int) -> Rows:
        """The rows of a chunk."""
        return Rows(index * self._size, min((index + 1) * self._size, self.rows))

    def arguments(self, rows: Rows) -> Any:
        """The function's arguments for a chunk."""
        return trees.unflatten(self._structure, [x[rows.start : rows.stop] for x in self.inputs])


def run(
    core: Core,
    call: str,
    fn: Callable[..., Any],
    chunks: Chunks,
    results: ChunkResults,
    progress: bool,
) -> Any:
    """Have the devices work through the chunks in one step, and return what `results` made."""
    __tracebackhide__ = True
    checks.function(fn, "fn")
    feed = Feed(chunks.count, core.topology.size, results.add if results.in_order else None)

    def work_through() -> None:
        member = current_member(call)
        member.restriction = Restriction(f"a chunk of {call}", any_device=True)
        tracer = tracer_of(member.step)
        for index in feed.indices(member, call):
            rows = chunks.bounds(index)
            with Call(call) as point:
                point.checkpoint()
            with tracer.span(member.rank, "chunk", str(rows)) if tracer else UNTRACED:
                chunk = Chunk.of(rows, compute(rows), copy=results.in_order)
                if member.abandoned:  # the caller has `out` back
                    raise Cancelled
                if results.in_order:
                    feed.hand_in(member, index, chunk)
                else:
                    results.add(chunk)
                del chunk
            advance(rows.stop - rows.start)

    def compute(rows: Rows) -> Any:
        try:
            return core.storage.delegate(fn, *chunks.arguments(rows))
        except Exception as error:
            outcomes.add_note(error, f"Raised in {call}, on {rows} of {chunks.rows}")
            raise

    with progress_bar(call, chunks.rows, shown=progress) as advance:
        core.run(call, core.storage.coordinator(work_through))
    return results.result()


def _with_rows(value: Any) -> Array:
    value = localized(value)
    if type(value) is ParallelTensor:
        raise UnfitLeafError(
            "is a ParallelTensor, but the chunks are cut from host arrays. "
            "Pass device.concatenate(...) of it, or use execute."
        )
    leaf = as_leaf(value)
    if np.ndim(leaf) == 0:
        raise UnfitLeafError(
            f"is {describe(leaf)}, which has no rows. A list of numbers is a tree; for an "
            "array, use np.asarray. To give every chunk a constant, let the function capture it."
        )
    return read_only(leaf)
