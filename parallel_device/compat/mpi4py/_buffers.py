"""mpi4py's buffer specifications, such as `[array, count, MPI.INT]`, as blocks of bytes."""

import itertools
import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ._constants import error
from ._datatypes import Datatype, as_datatype
from ._link import link
from ._memory import Bytes, take_in

PICKLE = "O"
"""The signature of an object's bytes."""


class Block(NamedTuple):
    """The part of a buffer that goes to one rank, or comes from one."""

    data: Bytes
    datatype: Datatype

    @property
    def elements(self) -> Any:
        """The same memory, as an array of its datatype."""
        return self.data.view(self.datatype._state.number)

    def __str__(self) -> str:
        element = self.datatype._state
        return f"{element.spelling}[{len(self.data) // element.dtype.itemsize}]"


def one(spec: Any, writes: bool) -> Block:
    """The buffer of a message, a broadcast or a reduction."""
    if type(spec) is np.ndarray:
        return Block(*take_in(spec, None, writes))
    return equal(spec, 1, writes)[0]


def equal(spec: Any, size: int, writes: bool) -> list[Block]:
    """A buffer with a block for each of `size` ranks. A count is that of one block."""
    buffer, count, start, datatype = _parts(spec, (list, tuple))
    data, datatype = _take_in(buffer, datatype, writes)
    start = 0 if start is None else operator.index(start)
    if start and not 0 <= start * datatype.extent <= len(data):
        raise ValueError(f"message: displacement {start} out of bounds")
    if count is None:
        count, rest = divmod(_count_of(data, datatype) - start, size)
        if rest:
            raise ValueError(
                f"message: cannot infer count, number of entries {count * size + rest} is not a "
                f"multiple of required number of blocks {size}"
            )
    count = operator.index(count)
    if count < 0:
        raise ValueError(f"message: negative count {count}")
    if count and buffer is None:
        raise ValueError(f"message: buffer is None but count is {count}")
    unit = datatype.extent
    return [_cut(data, (start + place * count) * unit, count, datatype) for place in range(size)]


def varied(spec: Any, size: int, writes: bool) -> list[Block]:
    """As `equal`, for the `v` forms, which have a count and a displacement for each block."""
    buffer, counts, starts, datatype = _parts(spec, (tuple,))
    data, datatype = _take_in(buffer, datatype, writes)
    if counts is None:
        small, extra = divmod(_count_of(data, datatype), size)
        counts = [small + (place < extra) for place in range(size)]
    counts = integers([counts] * size if isinstance(counts, Integral) else counts, size)
    if starts is None:
        starts = [0, *itertools.accumulate(counts[:-1])]
    elif isinstance(starts, Integral):
        starts = [place * int(starts) for place in range(size)]
    starts = [start * datatype.extent for start in integers(starts, size)]
    blocks = [_cut(data, at, n, datatype) for at, n in zip(starts, counts, strict=True)]
    return _checked_apart(blocks, starts, writes)


def mixed(spec: Any, size: int, writes: bool) -> list[Block]:
    """As `varied`, for `Alltoallw`, with a datatype for each block and displacements in bytes."""
    if not 2 <= len(spec) <= 4:
        raise ValueError("message: expecting 2 to 4 items")
    buffer, *layout, datatypes = spec
    counts, starts = layout[0] if len(layout) == 1 else layout or ([1] * size, [0] * size)
    data, _ = take_in(buffer, Datatype(), writes)
    columns = integers(starts, size), integers(counts, size), of_length(datatypes, size)
    blocks = [_cut(data, at, n, as_datatype(kind)) for at, n, kind in zip(*columns, strict=True)]
    return _checked_apart(blocks, columns[0], writes)


def of_length(items: Any, size: int) -> list[Any]:
    """An argument that has one item for each rank, or for each dimension."""
    found = list(items)
    if len(found) != size:
        raise ValueError(f"expecting {size} items, got {len(found)}")
    return found


def integers(items: Any, size: int) -> list[int]:
    """As `of_length`, for counts and the like."""
    return list(map(operator.index, of_length(items, size)))


def fill(block: Block, signature: str, data: Any, sender: int, call: str) -> None:
    """Copy what `sender` has sent into the start of `block`."""
    size = len(data)
    if size > len(block.data):
        raise error(
            "ERR_TRUNCATE",
            f"in {call}, rank {sender} has sent {size:,} bytes, but the buffer for them is "
            f"{block}, of {len(block.data):,}. Pass a larger one.",
        )
    require_same_type(signature, block.datatype._state.signature, size, sender, call)
    block.data.data[:size] = data


def require_same_type(sent: str, own: str, size: int, sender: int, call: str) -> None:
    """Complain of two signatures that differ. A pickle may be taken for single bytes."""
    if sent == own or not (sent and own and size):
        return
    if PICKLE not in (sent, own):
        complain(
            f"{call} takes the bytes of {np.dtype(sent)} from rank {sender} for {np.dtype(own)}. "
            "Use one datatype on both sides."
        )
    elif {sent, own}.isdisjoint(("u1", "i1", "S1")):
        complain(
            f"{call} gets {'a pickle' if sent == PICKLE else 'a buffer'} from rank {sender}. "
            "Pair send with recv, and Send with Recv."
        )


def complain(text: str) -> None:
    """The standard forbids this, and common MPIs let it pass."""
    link.ask("complain", text)


def require_apart(sent: Sequence[Block], filled: Sequence[Block]) -> None:
    """Refuse one buffer for both sending and receiving."""
    overlap = sent and filled and np.may_share_memory(sent[0].data, filled[0].data)
    if overlap and sent[0].data.ctypes.data == filled[0].data.ctypes.data:
        raise error("ERR_BUFFER", "sendbuf and recvbuf are the same memory. Use MPI.IN_PLACE.")


def _take_in(buffer: Any, datatype: Datatype | None, writes: bool) -> tuple[Bytes, Datatype]:
    """As `take_in`, with a complaint if an array's numbers would be misread."""
    if datatype and isinstance(buffer, np.ndarray) and buffer.itemsize > 1:
        own, named = buffer.dtype, datatype._state.dtype
        are_numbers = own.kind in "iuf" and named.kind in "iuf" and named.itemsize > 1
        if are_numbers and (own.itemsize, own.kind == "f") != (named.itemsize, named.kind == "f"):
            complain(
                f"an array of {own} is passed as {datatype.name}, which is {named}. Leave the "
                "datatype out, or convert the array with astype or view."
            )
    return take_in(buffer, datatype, writes)


def _checked_apart(blocks: list[Block], starts: list[int], writes: bool) -> list[Block]:
    """Complain of blocks that would be received on top of each other."""
    pairs = zip(starts, blocks, strict=True) if writes else ()
    spans = sorted((start, start + len(block.data)) for start, block in pairs if len(block.data))
    if any(end > start for (_, end), (start, _) in itertools.pairwise(spans)):
        complain("the blocks of recvbuf overlap. Check its counts and displacements.")
    return blocks


def _parts(spec: Any, pairs: tuple[type, ...]) -> tuple[Any, Any, Any, Datatype | None]:
    """The buffer, count, displacement and datatype. The middle two may come as one of `pairs`."""
    if not isinstance(spec, list | tuple):
        if spec is None:
            raise TypeError("message: expecting buffer or list/tuple, not None")
        return spec, None, None, None
    if not 2 <= len(spec) <= 4:
        raise ValueError("message: expecting 2 to 4 items")
    buffer, *layout = spec
    datatype = layout.pop() if len(spec) > 2 or isinstance(spec[1], Datatype | str) else None
    if len(layout) == 1 and isinstance(layout[0], pairs):
        layout = of_length(layout[0], 2)
    count, start = [*layout, None, None][:2]
    return buffer, count, start, None if datatype is None else as_datatype(datatype)


def _count_of(data: Bytes, datatype: Datatype) -> int:
    if not datatype:
        raise ValueError("message: cannot infer count, datatype is null")
    count, rest = divmod(len(data), datatype._state.dtype.itemsize)
    if rest:
        raise ValueError(
            f"message: cannot infer count, buffer length {len(data)} is not a multiple of "
            f"datatype extent {datatype.extent}"
        )
    return count


def _cut(data: Bytes, start: int, count: int, datatype: Datatype) -> Block:
    """So many elements, from the byte `start` on."""
    if count < 0:
        raise error("ERR_COUNT", f"a count is {count}, and must be at least 0.")
    stop = start + count * datatype.extent
    if count and not 0 <= start <= stop <= len(data):  # where mpi4py would leave the buffer
        raise ValueError(
            f"message: a count of {count:,} {datatype.name} needs the bytes from {start:,} to "
            f"{stop:,}, but the buffer has only {len(data):,}. Pass a larger one, or a lower count."
        )
    return Block(data[start:stop], datatype)
