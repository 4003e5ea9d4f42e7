"""Shard files: `.npz` archives that are written and read a block at a time, with no pickle."""

import ast
import contextlib
import hashlib
import itertools
import math
import os
import re
import textwrap
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from device_thread import checks
from device_thread.errors import DataLossError
from parallel_device.host.tensors.layout import Box, Shape, shape_of, whole
from parallel_device.rules.leaves import Array, UnfitLeafError
from parallel_device.runtime.call import Call
from parallel_device.runtime.step import this_thread

BLOCK_BYTES = 1 << 20
_SAMPLED_ELEMENTS = 64
_TYPE_CODE = re.compile(r"[<>|]([biufcSUV]\d+|[mM]8(\[([1-9]\d*)?[A-Za-z]+\])?)", re.ASCII)


@dataclass(frozen=True)
class Stored:
    """One array in a shard file."""

    file: str
    name: str
    dtype: np.dtype[Any]
    shape: Shape
    crc32: int

    @property
    def nbytes(self) -> int:
        """The size of its data."""
        return math.prod(self.shape) * self.dtype.itemsize


def spell_dtype(dtype: np.dtype[Any]) -> str:
    """A dtype as `.npy` headers describe it. Refuses one that would not come back the same."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError):
        text = dtype.str if dtype.names is None else ascii(dtype.descr)
        if parse_dtype(text) == dtype:
            return text
    raise UnfitLeafError(
        f"has the dtype {dtype}, which NumPy cannot store without pickle. "
        "Give it one of NumPy's own with astype, or save the fields of a record one by one."
    )


def parse_dtype(text: str) -> np.dtype[Any]:
    """The inverse of `spell_dtype`."""
    description: Any = ast.literal_eval(text) if text.startswith("[") else text
    if not _is_plain(description):
        raise ValueError(f"{checks.shown(text)} is not a dtype of plain elements")
    return npy.descr_to_dtype(description)


def can_exist(shape: Shape, dtype: np.dtype[Any]) -> bool:
    """Whether NumPy has such arrays. Even an empty one must have strides that fit 64 bits."""
    return math.prod(filter(None, shape)) * max(1, dtype.itemsize) < 2**63


def sample(array: Array) -> bytes:
    """A quick digest of a few elements. Arrays whose samples differ need no `digest`."""
    if not array.nbytes:
        return b""
    stride = array.size // _SAMPLED_ELEMENTS + 1
    return hashlib.sha256(_raw(array).flat[::stride].tobytes()).digest()


def are_equal(first: Array, other: Array) -> bool:
    """Whether two arrays of one dtype and shape hold the same bytes. Faster than two digests."""
    if first is other:
        return True
    pairs = zip(_data(first), _data(other), strict=True)
    return all(np.array_equal(np.frombuffer(a, "u1"), np.frombuffer(b, "u1")) for a, b in pairs)


def digest(array: Array) -> bytes:
    """A digest of all of an array's bytes."""
    hasher = hashlib.sha256()
    for data in _data(array):
        hasher.update(data)
    return hasher.digest()


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that did not exist, and that is on the disk when the block ends."""
    try:
        with path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = str(path)  # a failed write has none
        raise


def write(path: Path, arrays: Mapping[str, Array]) -> tuple[int, dict[str, int]]:
    """Write a shard. Return its size, and the CRC of each array."""
    with new_file(path) as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    member.write(_header(array.dtype, array.shape))
                    for data in _data(array):
                        member.write(data)
        return file.tell(), {name: archive.getinfo(f"{name}.npy").CRC for name in arrays}


def damaged(path: Path, reason: object) -> DataLossError:
    """The error for a file of a checkpoint that cannot be trusted."""
    brief = textwrap.shorten(str(reason), 200)  # it may quote any amount of the file
    return DataLossError(
        f"the checkpoint file {str(path)!r} is damaged: {brief}. Restore it from a copy."
    )


class Reader(contextlib.ExitStack):
    """Reads arrays from the shards in a folder, and keeps the latest file open."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._open: dict[str, zipfile.ZipFile] = {}

    def read(self, box: Box, dtype: np.dtype[Any], parts: Mapping[Box, Stored]) -> Array:
        """A new array with the part `box` of a whole, from the `parts` of it that meet the box."""
        array: Array = np.ndarray(shape_of(box), dtype)  # `np.empty` would widen "S0" to "S1"
        for place, stored in parts.items():
            if stored.nbytes:
                try:
                    self._copy(stored, place, _raw(array), box)
                except (PermissionError, MemoryError):
                    raise
                except Exception as error:  # zipfile has many ways to refuse a bad archive
                    raise damaged(self._folder / stored.file, repr(error)) from None
        return array

    def _archive(self, file: str) -> zipfile.ZipFile:
        if file not in self._open:
            self.close()
            self._open = {file: self.enter_context(zipfile.ZipFile(self._folder / file))}
        return self._open[file]

    def _copy(self, stored: Stored, place: Box, target: Array, box: Box) -> None:
        """Read all of `stored`, which its CRC needs, and keep what lies in `box`."""
        archive = self._archive(stored.file)
        info = archive.getinfo(f"{stored.name}.npy")
        header = _header(stored.dtype, stored.shape)
        expected = (zipfile.ZIP_STORED, len(header) + stored.nbytes, stored.crc32)
        with archive.open(info) as member:
            found = (info.compress_type, info.file_size, info.CRC)
            if found != expected or member.read(len(header)) != header:
                raise ValueError(f"{stored.name} is not the array that the manifest describes")
            for block in _blocks(place, target.itemsize):
                shape = shape_of(block)
                data = member.read(math.prod(shape) * target.itemsize)
                values = np.frombuffer(data, target.dtype).reshape(shape)
                if (common := _common(box, block)) is not None:
                    target[_index(common, box)] = values[_index(common, block)]


def _is_plain(description: Any) -> bool:
    """Whether it is spelled as NumPy writes it. NumPy reads far more, and dies of "m8[s/0]"."""
    match description:
        case str():
            return _TYPE_CODE.fullmatch(description) is not None
        case list():  # of fields, each with its name first
            return all(type(field) is tuple and _is_plain(field[1:]) for field in description)
        case (element,):
            return _is_plain(element)
        case (element, tuple(shape)):
            return _is_plain(element) and all(type(length) is int for length in shape)
    return False


def _header(dtype: np.dtype[Any], shape: Shape) -> bytes:
    """A version 2.0 `.npy` header. It is spelled here so that readers can compare it unparsed."""
    description = spell_dtype(dtype) if dtype.names is not None else repr(dtype.str)
    text = f"{{'descr': {description}, 'fortran_order': False, 'shape': {shape}}}"
    text += " " * (-(len(text) + 13) % npy.ARRAY_ALIGN) + "\n"
    return npy.magic(2, 0) + len(text).to_bytes(4, "little") + text.encode("ascii")


def _raw(array: Array) -> Array:
    """A view whose elements are plain bytes, so that copies keep a record's padding."""
    return array.view(f"V{array.itemsize}")


def _data(array: Array) -> Iterator[memoryview]:
    """An array's bytes in C order. Only blocks that are not contiguous are copied."""
    if array.nbytes:
        raw, box = _raw(array), whole(array.shape)
        for block in _blocks(box, array.itemsize):
            yield raw[_index(block, box)].ravel().view(np.uint8).data


def _blocks(box: Box, itemsize: int) -> Iterator[Box]:
    """Cut a box into consecutive runs of elements. On a device, each is a cancellation point."""
    room = max(1, BLOCK_BYTES // itemsize)
    cuts: list[list[tuple[int, int]]] = []
    for start, stop in reversed(box):
        cuts.insert(0, [(at, min(at + room, stop)) for at in range(start, stop, room)])
        room = max(1, room // (stop - start))
    for block in itertools.product(*cuts):
        if this_thread.member is not None:
            with Call("check_cancelled") as call:
                call.checkpoint()
        yield block


def _common(a: Box, b: Box) -> Box | None:
    box = tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))
    return box if all(start < stop for start, stop in box) else None


def _index(part: Box, of: Box) -> tuple[Any, ...]:
    sides = zip(part, of, strict=True)
    return (*(slice(start - origin, stop - origin) for (start, stop), (origin, _) in sides), ...)
