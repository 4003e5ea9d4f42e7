"""Pickling users' functions and data, apart from the message that carries them.

So whatever goes wrong with them is an error of the step, and never of the channel.
"""

import io
import marshal
import pickle
import pkgutil
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from parallel_device.mpi.wire.channel import require_received
from parallel_device.rules import containers
from parallel_device.rules.leaves import Array

Packed: TypeAlias = list[Any]
"""Buffers: a pickle, and then its arrays' memory, which is not copied."""

Reducer: TypeAlias = Callable[[Any], Any]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    special: Reducer | None = None

    def reducer_override(self, value: Any) -> Any:
        if self.special is not None and (reduced := self.special(value)) is not None:
            return reduced
        if type(value) is CodeType:  # cloudpickle would drop its file name, which errors need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, np.ndarray) and (reduced := _reduce_array(value)) is not None:
            return reduced
        reduced = super().reducer_override(value)
        if isinstance(value, type) and (registration := containers.registration(value)):
            return _as_tree(value, reduced, registration)
        return reduced


def pack(value: Any, special: Reducer | None = None) -> Packed:
    """Pickle `value`. `special` may give the reduction of an object, or `None`."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, 5, buffer_callback=buffers.append)
    pickler.special = special
    pickler.dump(value)
    return [pickle.PickleBuffer(file.getvalue()), *buffers]


def unpack(packed: Packed) -> Any:
    """The inverse of `pack`."""
    require_received(packed)
    return pickle.loads(packed[0], buffers=packed[1:])


def dumps(value: Any) -> bytes:
    """As `pack`, in one piece, for `pickle.loads`."""
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return file.getvalue()


def copied(array: Array, writeable: bool) -> Any:
    """The reduction of a plain array. NumPy's own would change the byte order of some dtypes."""
    # How NumPy rounds a complex product depends on the strides, so those travel too.
    strides = array.strides if array.dtype.kind == "c" and not array.flags.forc else None
    # As bytes, which keeps a record's padding. The axes keep their order in memory, which decides
    # how a sum along one of them rounds.
    raw = np.asarray(array).view(f"V{array.itemsize}")
    raw = raw if raw.flags.forc else raw.copy(order="K")
    return _array, (_AsNumPyDoes(raw), array.dtype, writeable, strides)


def _as_tree(cls: type, reduced: Any, registration: tuple[Any, ...]) -> Any:
    """The reduction of a class, amended so that it is a tree wherever it arrives."""
    if reduced is NotImplemented:  # it goes by its name
        name = f"{cls.__module__}:{cls.__qualname__}"
        reduced = pkgutil.resolve_name, (name,), None, None, None, None
    make, arguments, state, _, _, set_state = reduced
    return make, arguments, (set_state, state, registration), None, None, _register


def _register(cls: type, parts: tuple[Any, Any, Any]) -> None:
    set_state, state, registration = parts
    if set_state is not None:
        set_state(cls, state)
    containers.register(*registration)


class _AsNumPyDoes:
    def __init__(self, array: Array) -> None:
        self._array = array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._array.__reduce_ex__(protocol)


def _reduce_array(array: Array) -> Any:
    kind: Any = type(array)
    if kind is np.ndarray or kind is np.memmap:
        is_plain = array.itemsize and not array.dtype.hasobject
        return copied(array, array.flags.writeable) if is_plain else None
    methods = "__reduce__", "__reduce_ex__", "__setstate__"
    if any(getattr(kind, name) is not getattr(np.ndarray, name) for name in methods):
        return None  # the class knows how it travels
    return (
        np.ndarray.view,
        (array.view(np.ndarray), kind),
        array.__getstate__(),
        None,
        None,
        _restore,
    )


def _restore(array: Array, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    for name, value in ((attributes or {}) | (slots or {})).items():
        object.__setattr__(array, name, value)


def _array(raw: Array, dtype: Any, writeable: bool, strides: tuple[int, ...] | None) -> Array:
    array: Array = raw.view(dtype)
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
