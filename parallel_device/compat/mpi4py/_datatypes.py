"""The built-in datatypes, each of which is a NumPy dtype."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ._handles import PREDEFINED, Handle, checked, predefine
from ._uncovered import ATTRIBUTES, lacks

# By NumPy's code. Names that are joined by "=" are one datatype.
_SIMPLE = {
    "?": "C_BOOL=BOOL CXX_BOOL",
    "b": "SIGNED_CHAR",
    "h": "SHORT=SIGNED_SHORT",
    "i": "INT=SIGNED_INT INTEGER=F_INT LOGICAL=F_BOOL",
    "l": "LONG=SIGNED_LONG",
    "q": "LONG_LONG=SIGNED_LONG_LONG",
    "p": "AINT COUNT OFFSET",
    "B": "UNSIGNED_CHAR BYTE PACKED",
    "H": "UNSIGNED_SHORT",
    "I": "UNSIGNED=UNSIGNED_INT",
    "L": "UNSIGNED_LONG",
    "Q": "UNSIGNED_LONG_LONG",
    "e": "FLOAT16_T",
    "f": "FLOAT=FLOAT32_T REAL=F_FLOAT REAL4",
    "d": "DOUBLE=FLOAT64_T DOUBLE_PRECISION=F_DOUBLE REAL8",
    "g": "LONG_DOUBLE",
    "F": "C_FLOAT_COMPLEX=C_COMPLEX CXX_FLOAT_COMPLEX COMPLEX=F_COMPLEX=F_FLOAT_COMPLEX COMPLEX8",
    "D": "C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX=F_DOUBLE_COMPLEX COMPLEX16",
    "G": "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX",
    "S1": "CHAR CHARACTER",
    "U1": "WCHAR",
    **{f"i{n}": f"INT{8 * n}_T=SINT{8 * n}_T INTEGER{n}" for n in (1, 2, 4, 8)},
    **{f"u{n}": f"UINT{8 * n}_T" for n in (1, 2, 4, 8)},
}
# A value and an int, for MINLOC and MAXLOC.
_PAIRS = {
    "h": "SHORT_INT",
    "i": "INT_INT=TWOINT",
    "l": "LONG_INT",
    "f": "FLOAT_INT",
    "d": "DOUBLE_INT",
    "g": "LONG_DOUBLE_INT",
}
# As in an MPI that lacks them.
_NULL = """DATATYPE_NULL BFLOAT16_T COMPLEX4 COMPLEX32 INTEGER16 LOGICAL1 LOGICAL2 LOGICAL4 LOGICAL8
    LOGICAL16 REAL2 REAL16"""


@dataclass(eq=False)
class Element:
    """What a datatype refers to."""

    name: str
    dtype: np.dtype[Any]
    signature: str  # on which sender and receiver must agree. Empty for bytes, which fit all

    def __post_init__(self) -> None:
        self.spelling = str(self.dtype)
        self.number = np.dtype("b") if self.dtype.kind == "S" else self.dtype  # to compute with


@lacks(
    ATTRIBUTES,
    """Create_contiguous Create_darray Create_f90_complex Create_f90_integer Create_f90_real
    Create_hindexed Create_hindexed_block Create_hvector Create_indexed Create_indexed_block
    Create_resized Create_struct Create_subarray Create_vector Get_attr Get_contents Get_envelope
    Get_value_index Match_size Pack Pack_external Pack_external_size Pack_size Resized Unpack
    Unpack_external combiner contents decode envelope""",
)
class Datatype(Handle[Element], error_class="ERR_TYPE"):
    def Get_size(self) -> int:
        dtype = self._state.dtype
        return dtype[0].itemsize + dtype[1].itemsize if dtype.names else dtype.itemsize

    def Get_extent(self) -> tuple[int, int]:
        return 0, self._state.dtype.itemsize

    def Get_name(self) -> str:
        return self._state.name

    def Set_name(self, name: str) -> None:
        self._state.name = name

    def Dup(self) -> Self:
        return self._of(replace(self._state, name=""))

    def Commit(self) -> Self:
        return self

    def tocode(self) -> str:
        return self._state.dtype.char

    @classmethod
    def fromcode(cls, code: str) -> "Datatype":
        if code not in TYPEDICT:
            raise ValueError(f"cannot map code {code!r} to an MPI datatype")
        return for_code(code)

    Create_dup, Get_true_extent = Dup, Get_extent
    size, typechar, name = property(Get_size), property(tocode), property(Get_name, Set_name)
    lb = true_lb = property(lambda self: self.Get_extent()[0])
    extent = ub = true_extent = true_ub = property(lambda self: self.Get_extent()[1])
    typestr = property(lambda self: f"{self._state.dtype.kind}{self.extent}")
    is_named = is_predefined = property(Handle._is_predefined)


def _define(dtype: np.dtype[Any], names: str) -> None:
    for first, *aliases in (each.split("=") for each in names.split()):
        signature = "" if first in ("BYTE", "PACKED") else dtype.str[1:]
        datatype = Datatype._of(Element(f"MPI_{first}", dtype, signature))
        for name in first, *aliases:
            predefine(name, datatype)


for _code, _names in _SIMPLE.items():
    _define(np.dtype(_code), _names)
for _code, _names in _PAIRS.items():
    _define(np.dtype(f"{_code},i", align=True), _names)
for _name in _NULL.split():
    predefine(_name, Datatype())

_BY_CODE = {code: PREDEFINED[names.split()[0].split("=")[0]] for code, names in _SIMPLE.items()}
_SAME_CODE = {
    **dict.fromkeys(("c", "a", "S", "s", "1s"), "S1"),
    **dict.fromkeys(("U", "w", "1w"), "U1"),
    **dict.fromkeys(("M", "M8", "m", "m8"), "i8"),
    **{np.dtype(code).str[1:]: code for code in "?gGefdFD"},
    "Zf": "F",
    "Zd": "D",
    "Zg": "G",
    "n": "p",
    "N": "L",
    "P": "L",
    "u": "u2",
    "1u": "u2",
}
TYPEDICT: dict[str, Any] = _BY_CODE | {code: _BY_CODE[same] for code, same in _SAME_CODE.items()}
"""`MPI._typedict`: by the codes of NumPy, `array` and `struct`."""
BYTE: Any = PREDEFINED["BYTE"]


def for_code(code: str) -> Datatype:
    """The datatype for a code in `TYPEDICT`."""
    if code not in TYPEDICT:
        raise KeyError(f"cannot map {code!r} to MPI datatype")
    datatype: Datatype = TYPEDICT[code]
    return datatype


def for_dtype(dtype: np.dtype[Any]) -> Datatype:
    """The datatype of an array's elements."""
    return for_code(dtype.str[1:] if dtype.kind in "SU" else dtype.char)


def as_datatype(value: Any) -> Datatype:
    """A datatype as a buffer specification may give it."""
    return for_code(value) if isinstance(value, str) else checked(value, Datatype, "the datatype")
