"""MPI's numbers, with the values that MPICH gives them, and its exception."""

import functools
from typing import Any

UNDEFINED = -32766
ANY_SOURCE, ANY_TAG, PROC_NULL = -2, -1, -1
IDENT, CONGRUENT, SIMILAR, UNEQUAL = range(4)
GRAPH, CART, DIST_GRAPH = range(1, 4)
THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE = range(4)
COMM_TYPE_SHARED = 1
VERSION, SUBVERSION = 4, 1
MAX_PROCESSOR_NAME = MAX_OBJECT_NAME = 128
BSEND_OVERHEAD = 96
TAG_UB = 1681915905  # a key for `Get_attr`
INFO_NULL, ERRORS_RETURN = None, -2000

_ERRORS = {
    "SUCCESS": (0, "No error"),
    "ERR_BUFFER": (1, "Invalid buffer"),
    "ERR_COUNT": (2, "Invalid count"),
    "ERR_TYPE": (3, "Invalid datatype"),
    "ERR_TAG": (4, "Invalid tag"),
    "ERR_COMM": (5, "Invalid communicator"),
    "ERR_RANK": (6, "Invalid rank"),
    "ERR_ROOT": (7, "Invalid root"),
    "ERR_GROUP": (8, "Invalid group"),
    "ERR_OP": (9, "Invalid operator"),
    "ERR_TOPOLOGY": (10, "Invalid topology"),
    "ERR_DIMS": (11, "Invalid dimensions"),
    "ERR_ARG": (12, "Invalid argument"),
    "ERR_UNKNOWN": (13, "Unknown error"),
    "ERR_TRUNCATE": (14, "Message truncated"),
    "ERR_OTHER": (15, "Other error"),
    "ERR_INTERN": (16, "Internal error"),
    "ERR_IN_STATUS": (17, "Error in a status"),
    "ERR_PENDING": (18, "Pending request"),
    "ERR_REQUEST": (19, "Invalid request"),
    "ERR_UNSUPPORTED_OPERATION": (44, "Unsupported operation"),
    "ERR_LASTCODE": (2**30 - 1, "Last error code"),
}
_TEXTS = dict(_ERRORS.values())


class _Marker(int):
    """What stands in place of a buffer."""

    def __repr__(self) -> str:
        return "IN_PLACE" if self else "BOTTOM"

    def __reduce__(self) -> str:
        return repr(self)


BOTTOM, IN_PLACE = _Marker(0), _Marker(-1)

NAMES: dict[str, Any] = {name: value for name, value in globals().items() if name.isupper()}
"""Those of the module `MPI`."""
NAMES |= {name: code for name, (code, _) in _ERRORS.items()}
NAMES |= {"BottomType": _Marker, "InPlaceType": _Marker}


def Get_error_class(errorcode: int) -> int:
    """Here each code is its own class."""
    return errorcode


def Get_error_string(errorcode: int) -> str:
    """The words for a code."""
    return _TEXTS.get(errorcode, "Unknown error")


@functools.total_ordering
class Error(RuntimeError):
    """`MPI.Exception`, which also stands for its code."""

    __module__, __qualname__ = "mpi4py.MPI", "Exception"

    def __init__(self, ierr: int = 0, /) -> None:
        super().__init__(ierr)
        self.error_code = self.error_class = ierr
        self.error_string = Get_error_string(ierr)

    def Get_error_code(self) -> int:
        return self.error_code

    def Get_error_class(self) -> int:
        return self.error_class

    def Get_error_string(self) -> str:
        return self.error_string

    __str__, __int__, __hash__ = Get_error_string, Get_error_code, Get_error_code

    def __repr__(self) -> str:
        return f"MPI.Exception({self.error_code})"

    def __bool__(self) -> bool:
        return bool(self.error_code)

    def __eq__(self, other: object) -> bool:
        return other == self.error_code

    def __lt__(self, other: Any) -> bool:
        return bool(other > self.error_code)


Error.__name__ = "Exception"


def error(kind: str, detail: str) -> Error:
    """An `MPI.Exception` of a class such as "ERR_RANK"."""
    made = Error(NAMES[kind])
    made.error_string += f": {detail}"
    return made


def integer(value: Any) -> int:
    """An argument as mpi4py takes it for a C int, which cuts a float short."""
    if not hasattr(value, "__int__") and not hasattr(value, "__index__"):
        raise TypeError(f"an integer is required, not {type(value).__name__}")
    number = int(value)
    if not -(2**31) <= number < 2**31:
        raise OverflowError("value too large to convert to int")
    return number
