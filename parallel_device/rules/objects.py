"""Objects that are no arrays, on their way between devices. Each recipient gets its own copy."""

import io
import pickle
from types import FunctionType, ModuleType
from typing import Any

from device_thread.errors import InvalidArgumentError, brief
from parallel_device.rules import foreign
from parallel_device.rules.leaves import DeviceLocal, UnfitLeafError

_CODE = (type, FunctionType, ModuleType)


class Pickled:
    """An object as it was at one moment. Immutable.

    Classes and functions are kept beside the pickle and not copied, so local ones do as well.
    """

    __slots__ = ("_code", "_data", "_type")

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        self._type = type(value).__name__
        try:
            pickler.dump(value)
        except (UnfitLeafError, MemoryError):
            raise
        except foreign.ForeignArrayError as refusal:
            raise UnfitLeafError(f"has a part that {refusal}") from None
        except Exception as error:
            raise UnfitLeafError(
                f"is a {self._type} that cannot be copied to another device, because it cannot be "
                f"pickled: {brief(error)}. Pass plain data, and keep locks, open files and the "
                "like on their own device, as device.create does."
            ) from None
        self._data, self._code = file.getvalue(), pickler.code

    @property
    def nbytes(self) -> int:
        """The size of the pickle."""
        return len(self._data)

    def load(self) -> Any:
        """A new copy of the object."""
        return _Unpickler(self._data, self._code).load()

    def __str__(self) -> str:
        return self._type


def pickled(value: Any, name: str) -> Pickled:
    """`Pickled(value)`, with an error that calls it `name`."""
    try:
        return Pickled(value)
    except UnfitLeafError as unfit:
        raise InvalidArgumentError(f"{name} {unfit}") from None


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 4)  # with 5, the copy of a read-only array would be read-only
        self.code: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, _CODE):
            return None
        self.code[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, DeviceLocal):
            return _itself, (value._here(),)
        if (library := foreign.library_of(value)) and (
            fit := library.to_pickle(value)
        ) is not value:
            return _itself, (fit,)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, code: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._code = code

    def persistent_load(self, key: int) -> Any:
        return self._code[key]


def _itself(value: Any) -> Any:
    return value
