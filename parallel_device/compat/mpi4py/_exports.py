"""Views of the arrays that other libraries export by DLPack or the CUDA array interface."""

import ctypes
import os
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._uncovered import refusal

_DLPACK_CPU = 1
_DLPACK_KINDS = {(0, 1): "i", (1, 1): "u", (2, 1): "f", (2, 2): "c", (5, 1): "c", (6, 1): "b"}
"""By code and lanes."""
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def from_dlpack(buffer: Any) -> NDArray[Any]:
    """`np.from_dlpack` would refuse bfloat16 and long double, which mpi4py can send."""
    if buffer.__dlpack_device__()[0] != _DLPACK_CPU:
        raise refusal("a buffer on a GPU")
    capsule = buffer.__dlpack__()  # which frees the tensor when it goes
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    size, axes = tensor.bits * tensor.lanes // 8, range(tensor.ndim)
    return _view(
        (buffer, capsule),
        data=(tensor.data + tensor.byte_offset, False),
        typestr=f"={_DLPACK_KINDS.get((tensor.code, tensor.lanes), 'V')}{size}",
        shape=tuple(tensor.shape[axis] for axis in axes),
        strides=tuple(size * tensor.strides[axis] for axis in axes) if tensor.strides else None,
    )


def from_cuda(buffer: Any) -> NDArray[Any]:
    """Pinned and managed memory will do. A system call can try an address without a crash."""
    array = _view(buffer, **buffer.__cuda_array_interface__)
    reader, writer = os.pipe()
    try:
        os.write(writer, array[(slice(1),) * array.ndim + (...,)].data)
    except OSError:
        raise refusal("a buffer on a GPU") from None
    finally:
        os.close(reader)
        os.close(writer)
    return array


def _view(owner: object, **interface: Any) -> NDArray[Any]:
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface | {"version": 3}))
