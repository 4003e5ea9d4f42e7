"""`MPI.Status`."""

from dataclasses import dataclass

from ._constants import ANY_SOURCE, ANY_TAG, UNDEFINED
from ._datatypes import BYTE, Datatype
from ._uncovered import lacks


@lacks("f2py py2f tomemory")
@dataclass(init=False)
class Status:
    source: int = ANY_SOURCE
    tag: int = ANY_TAG
    error: int = 0
    count: int = 0  # in bytes
    cancelled: bool = False

    def __init__(self, status: "Status | None" = None) -> None:
        if status is not None:
            checked_status(status)
            status._copy_to(self)

    def _copy_to(self, other: "Status") -> None:
        other.source, other.tag, other.error = self.source, self.tag, self.error
        other.count, other.cancelled = self.count, self.cancelled

    def Get_source(self) -> int:
        return self.source

    def Set_source(self, source: int) -> None:
        self.source = source

    def Get_tag(self) -> int:
        return self.tag

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Get_error(self) -> int:
        return self.error

    def Set_error(self, error: int) -> None:
        self.error = error

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        count, rest = divmod(self.count, datatype.Get_extent()[1])
        return UNDEFINED if rest else count

    def Get_elements(self, datatype: Datatype) -> int:
        count = self.Get_count(datatype)
        return 2 * count if datatype._state.dtype.names and count != UNDEFINED else count

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self.count = count * datatype.extent

    def Is_cancelled(self) -> bool:
        return self.cancelled

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = bool(flag)


def checked_status(status: Status | None) -> Status:
    """The argument `status`, or else one to throw away."""
    if status is not None and not isinstance(status, Status):
        raise TypeError(f"status must be an MPI.Status, not {type(status).__name__}")
    return Status() if status is None else status
