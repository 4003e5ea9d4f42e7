"""What communicators, groups, requests, datatypes and operators have in common."""

from typing import Any, ClassVar, Generic, Self, TypeVar

from ._constants import error
from ._uncovered import HANDLES, lacks

S = TypeVar("S")
H = TypeVar("H", bound="Handle[Any]")

PREDEFINED: dict[str, "Handle[Any]"] = {}  # by their names in `MPI`; filled during imports


class Handle(Generic[S]):
    """It refers to a state, or is null. A copy, as in `MPI.Comm(comm)`, refers to the same."""

    _error_class: ClassVar[str]
    _family: ClassVar[type["Handle[Any]"]]  # such as `Comm`, for all kinds of communicator
    _held: S | None

    def __init_subclass__(cls, error_class: str = "") -> None:
        if error_class:
            cls._error_class, cls._family = error_class, lacks(HANDLES)(cls)

    def __new__(cls, other: "Handle[S] | None" = None, /, *args: Any, **kwargs: Any) -> Self:
        handle = super().__new__(cls)
        handle._held = None if other is None else checked(other, cls._family, "argument")._held
        return handle

    @classmethod
    def _of(cls, state: S | None) -> Self:
        handle = object.__new__(cls)
        handle._held = state
        return handle

    @property
    def _state(self) -> S:
        if self._held is None:
            kind = self._family.__name__
            raise error(self._error_class, f"this {kind} is null. It may have been freed.")
        return self._held

    def __bool__(self) -> bool:
        return self._held is not None

    def __eq__(self, other: object) -> bool:
        return self._held is other._held if isinstance(other, self._family) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        equal = [name for name, handle in PREDEFINED.items() if handle == self]
        if not equal:
            raise ValueError(f"cannot serialize 'mpi4py.MPI.{type(self).__name__}' instance")
        same = [name for name in equal if PREDEFINED[name] is self]
        return (_predefined, (same[0],)) if same else (type(self), (PREDEFINED[equal[0]],))

    def _is_predefined(self) -> bool:
        return self in PREDEFINED.values()

    def Free(self) -> None:
        if self._state and self._is_predefined():
            raise error(self._error_class, f"a predefined {type(self).__name__} cannot be freed.")
        self._held = None

    def free(self) -> None:
        if not self._is_predefined():
            self.Free()


def predefine(name: str, handle: H) -> H:
    """Make `handle` a constant of `MPI`."""
    PREDEFINED[name] = handle
    return handle


def checked(value: Any, kind: type[H], name: str) -> H:
    """The argument `name`, which must be a `kind`."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be an MPI.{kind.__name__}, not {type(value).__name__}")
    return value


def _predefined(name: str) -> Any:
    return PREDEFINED[name]
