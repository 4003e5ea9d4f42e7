"""Pickling users' functions and data, apart from the message that carries them.

So whatever goes wrong with them is an error of the step, and never of the channel.
"""

import io
import marshal
import mmap
import os
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from device_thread.errors import UnavailableError
from parallel_device.rules.leaves import Array

Packed: TypeAlias = tuple[bytes, list[Any]]
"""A pickle, and the arrays' memory, which is not copied."""

Reducer: TypeAlias = Callable[[Any], Any]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    special: Reducer | None = None
    maps_by_path = False

    def reducer_override(self, value: Any) -> Any:
        if self.special is not None and (reduced := self.special(value)) is not None:
            return reduced
        if type(value) is CodeType:  # cloudpickle would drop its file name, which errors need
            return marshal.loads, (marshal.dumps(value),)
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            if self.maps_by_path and (where := _place_in_file(value)) is not None:
                return _mapped, (*where, value.shape, value.strides, value.dtype)
            # How NumPy rounds a complex product depends on the strides, so those travel too.
            strides = value.strides if value.dtype.kind == "c" and not value.flags.forc else None
            return _array, (_Data(value), value.flags.writeable, strides)
        return super().reducer_override(value)


class _Data:
    """An array that NumPy pickles out of band."""

    def __init__(self, array: Array) -> None:
        self._array = np.asarray(array)
        if not array.flags.forc:
            # As bytes, which keeps a record's padding. The axes keep their order in memory,
            # which decides how a sum along one of them rounds.
            raw = self._array.view(f"V{array.itemsize}") if array.dtype.names else self._array
            self._array = raw.copy(order="K").view(array.dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._array.__reduce_ex__(protocol)


def pack(value: Any, special: Reducer | None = None, *, maps_by_path: bool = False) -> Packed:
    """Pickle `value`. `special` may give the reduction of an object, or `None`."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, 5, buffer_callback=buffers.append)
    pickler.special, pickler.maps_by_path = special, maps_by_path
    pickler.dump(value)
    return file.getvalue(), buffers


def unpack(packed: Packed) -> Any:
    """The inverse of `pack`."""
    return pickle.loads(packed[0], buffers=packed[1])


def forwarded(packed: Packed) -> Packed:
    """A received pickle, ready to be sent on without a copy."""
    return packed[0], [pickle.PickleBuffer(buffer) for buffer in packed[1]]


def _array(array: Array, writeable: bool, strides: tuple[int, ...] | None) -> Array:
    if strides is not None:
        reaches = [
            stride * (length - 1) for stride, length in zip(strides, array.shape, strict=True)
        ]
        memory = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
        offset = -sum(reach for reach in reaches if reach < 0)
        values, array = array, np.ndarray(array.shape, array.dtype, memory, offset, strides)
        array[...] = values
    if not writeable:
        array.setflags(write=False)
    return array


def _place_in_file(array: Array) -> tuple[str, int] | None:
    """The path and offset of a view of a read-only memory map."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    is_mapped = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
    if not (is_mapped and root.mode == "r" and root.filename and array.size):
        return None
    if not _is_still_at(root.base, str(root.filename)):
        return None
    return str(root.filename), root.offset + array.ctypes.data - root.ctypes.data


def _is_still_at(mapping: mmap.mmap, path: str) -> bool:
    """Whether the mapped file has not been removed or replaced. Only Linux can tell for sure."""
    start = np.frombuffer(mapping, np.uint8).ctypes.data
    end = start + len(mapping) + -len(mapping) % mmap.PAGESIZE
    try:
        return os.readlink(f"/proc/self/map_files/{start:x}-{end:x}") == os.path.realpath(path)
    except OSError:
        return os.path.exists(path) and os.path.getsize(path) == mapping.size()


def _mapped(path: str, offset: int, shape: Any, strides: Any, dtype: Any) -> Array:
    try:
        return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)
    except (OSError, TypeError, ValueError) as error:
        raise UnavailableError(
            f"a read-only memory map travels as its path, and this worker cannot map {path}: "
            f"{error}. Put the file on every host, or pass copy=True."
        ) from None
