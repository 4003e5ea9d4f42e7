"""The bytes of whatever mpi4py takes as a buffer."""

import contextlib
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _exports
from ._constants import BOTTOM
from ._datatypes import BYTE, Datatype, for_code, for_dtype

Bytes: TypeAlias = NDArray[np.uint8]

NOTHING: Bytes = np.empty(0, np.uint8)
_NATIVE_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">!")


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
    with contextlib.suppress(TypeError):
        return memoryview(buffer)
    if hasattr(buffer, "__dlpack__"):
        return _exports.from_dlpack(buffer)
    if hasattr(buffer, "__cuda_array_interface__"):
        return _exports.from_cuda(buffer)
    raise TypeError(
        f"message: expecting buffer or list/tuple, not {type(buffer).__name__}. Pass an array, or "
        "use the lowercase method, which takes any object."
    )
