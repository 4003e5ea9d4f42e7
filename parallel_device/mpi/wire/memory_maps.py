"""Memory maps travel from the host as their place in a file, so that all processes share them."""

import mmap
import os
import weakref
from typing import Any

import numpy as np

from device_thread.errors import UnavailableError
from parallel_device.mpi.wire import packing
from parallel_device.rules.leaves import Array

_written: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()  # a worker's; its device's thread uses it


def reduce(array: Any) -> Any:
    """The reduction of a view of a memory map, or `None` if a plain copy will do."""
    if type(array) not in (np.ndarray, np.memmap) or not array.size or array.dtype.hasobject:
        return None
    root, writeable = array, array.flags.writeable
    while isinstance(root.base, np.ndarray):
        root = root.base
    mapping = root.base.obj if isinstance(root.base, memoryview) else root.base
    mode = getattr(root, "mode", None)
    if not isinstance(mapping, mmap.mmap) or mode == "c" or (mode != "r" and not writeable):
        return None
    path = getattr(root, "filename", None)
    if not path or not _is_still_at(mapping, str(path)):
        return packing.copied(array, writeable=False)  # so that a write fails, and does not vanish
    if writeable:
        mapping.flush()  # for workers on other machines
    offset = root.offset + array.ctypes.data - root.ctypes.data
    form = array.shape, array.dtype, offset, array.strides
    return _mapped, (str(path), "r+" if writeable else "r", type(array), *form)


def flush() -> None:
    """On a worker, write out what device code has written to the host's maps."""
    for mapping in list(_written):
        mapping.flush()


def _is_still_at(mapping: mmap.mmap, path: str) -> bool:
    """Whether the mapped file has not been removed or replaced. Only Linux can tell for sure."""
    start = np.frombuffer(mapping, np.uint8).ctypes.data
    end = start + len(mapping) + -len(mapping) % mmap.PAGESIZE
    try:
        return os.readlink(f"/proc/self/map_files/{start:x}-{end:x}") == os.path.realpath(path)
    except OSError:
        return os.path.exists(path) and os.path.getsize(path) == mapping.size()


def _mapped(
    path: str, mode: Any, kind: Any, shape: Any, dtype: Any, offset: int, strides: Any
) -> Array:
    try:
        whole: Any = np.memmap(path, np.uint8, mode)
        array: Array = np.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    except (OSError, TypeError, ValueError) as error:
        raise UnavailableError(
            f"a memory map travels as its path, and this worker cannot map {path}: "
            f"{error}. Put the file on every host, or pass a copy: np.array(x)."
        ) from None
    if kind is np.memmap:
        array.__array_finalize__(whole)  # which gives it `filename` and the like
    if mode == "r+":
        _written.add(whole.base)
    return array
