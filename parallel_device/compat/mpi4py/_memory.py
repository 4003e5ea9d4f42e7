"""The bytes of whatever mpi4py takes as a buffer."""

import os
import sys
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._constants import BOTTOM
from ._datatypes import BYTE, Datatype, for_code, for_dtype
from ._uncovered import refusal

Bytes: TypeAlias = NDArray[np.uint8]

NOTHING: Bytes = np.empty(0, np.uint8)
_NATIVE_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">!")
_DLPACK_CPU = 1


def take_in(buffer: Any, datatype: Datatype | None, writes: bool) -> tuple[Bytes, Datatype]:
    """A view of `buffer`, and `datatype`, which by default is that of its elements."""
    if buffer is None or buffer is BOTTOM:
        return NOTHING, BYTE if datatype is None else datatype
    source = buffer if isinstance(buffer, np.ndarray) else _exported(buffer)
    if isinstance(source, memoryview):
        if not source.c_contiguous:
            raise _not_contiguous()
        data = np.frombuffer(source, np.uint8)
        own = for_code(source.format.lstrip(_NATIVE_ORDER)) if datatype is None else datatype
    else:
        if not source.flags.forc:
            raise _not_contiguous()
        own = _of_elements(source.dtype) if datatype is None else datatype
        data = np.asarray(source).ravel("K").view(np.uint8)
    if writes and not data.flags.writeable:
        raise BufferError(
            f"the {type(buffer).__name__} to receive into is not writable. Pass a writable one, "
            "such as np.empty_like makes."
        )
    return data, own


def _of_elements(dtype: np.dtype[Any]) -> Datatype:
    if not dtype.isnative or dtype.kind in "mM":
        raise BufferError(f"MPI has no datatype for {dtype}. Convert the array with astype.")
    return for_dtype(dtype)


def _not_contiguous() -> BufferError:
    return BufferError("the buffer is not contiguous. Pass a copy, such as array.copy() makes.")


def _exported(buffer: Any) -> "memoryview | NDArray[Any]":
    try:
        return memoryview(buffer)
    except TypeError:
        if hasattr(buffer, "__dlpack__"):
            return _from_dlpack(buffer)
        if hasattr(buffer, "__cuda_array_interface__"):
            return _from_cuda(buffer)
    raise TypeError(
        f"message: expecting buffer or list/tuple, not {type(buffer).__name__}. Pass an array, or "
        "use the lowercase method, which takes any object."
    )


def _from_dlpack(buffer: Any) -> NDArray[Any]:
    if buffer.__dlpack_device__()[0] != _DLPACK_CPU:
        raise refusal("a buffer on a GPU")
    array = np.from_dlpack(buffer)
    try:
        buffer.__dlpack__(max_version=(1, 0))
    except TypeError:  # DLPack had no flag before 1.0. NumPy assumes read-only, and mpi4py not
        return _view(array, array.__array_interface__ | {"data": (array.ctypes.data, False)})
    return array


def _from_cuda(buffer: Any) -> NDArray[Any]:
    """Pinned and managed memory will do. A system call can try an address without a crash."""
    array = _view(buffer, buffer.__cuda_array_interface__ | {"version": 3})
    reader, writer = os.pipe()
    try:
        os.write(writer, array[(slice(1),) * array.ndim + (...,)].data)
    except OSError:
        raise refusal("a buffer on a GPU") from None
    finally:
        os.close(reader)
        os.close(writer)
    return array


def _view(owner: object, interface: dict[str, Any]) -> NDArray[Any]:
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface))
