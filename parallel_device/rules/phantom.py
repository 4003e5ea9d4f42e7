"""An array without data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError


class Phantom:
    """A shape and a dtype that tensors, collectives and messages treat as an array.

    It takes no memory, so a simulator can time a model that this machine could not hold.

    >>> weights = Phantom((70_000, 1_000_000), "float16")
    >>> weights.nbytes, weights[:7].T
    (140000000000, Phantom((1000000, 7), 'float16'))
    """

    __slots__ = ("_dtype", "_shape")

    def __init__(self, shape: int | Sequence[int], dtype: Any = np.float64) -> None:
        lengths = shape if isinstance(shape, tuple | list) else (shape,)
        self._shape = tuple(checks.integer(n, "each length in shape", least=0) for n in lengths)
        if len(self._shape) > 64 or math.prod(filter(None, self._shape)) >= 2**63:
            raise InvalidArgumentError(f"shape={checks.shown(shape)} is too large for any array")
        try:
            self._dtype: np.dtype[Any] = np.dtype(dtype)
        except TypeError:
            raise InvalidArgumentError(
                f"dtype must be a NumPy dtype, not {checks.shown(dtype)}. "
                "For bfloat16, import ml_dtypes first. Only the size counts, so float16 also does."
            ) from None

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of the axes."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements that it does not have."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        """The bytes that a real array would take."""
        return self.size * self._dtype.itemsize

    @property
    def T(self) -> Phantom:
        """The transpose."""
        return self._with_shape(self._shape[::-1])

    def reshape(self, *shape: Any) -> Phantom:
        """As `ndarray.reshape`."""
        return self._with_shape(self._outline().reshape(*shape).shape)

    def astype(self, dtype: Any) -> Phantom:
        """The same shape with another dtype."""
        return Phantom(self._shape, dtype)

    def __getitem__(self, index: Any) -> Phantom:
        return self._with_shape(self._outline()[index].shape)

    def __len__(self) -> int:
        return len(self._outline())

    def __eq__(self, other: object) -> bool:
        return type(other) is Phantom and (self._shape, self._dtype) == (other._shape, other._dtype)

    def __hash__(self) -> int:
        return hash((self._shape, self._dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise InvalidArgumentError(
            f"{self!r} has no data to compute with. Declare the computation with "
            "pdev.work(flops=...), and make a Phantom for its result."
        )

    def __repr__(self) -> str:
        return f"Phantom({self._shape}, {str(self._dtype)!r})"

    # What rules make of phantoms. A subclass can note how the data would have to move.

    def _zeros(self, shape: Sequence[int], dtype: Any) -> Phantom:
        return Phantom(shape, dtype)

    def _joined(self, parts: Sequence[Any], axis: int, shape: Sequence[int]) -> Phantom:
        return Phantom(shape, self._dtype)

    def _outline(self) -> Any:
        """A real array of this shape whose elements have no bytes, so that NumPy does the sums."""
        return np.empty(self._shape, "V0")

    def _with_shape(self, shape: tuple[int, ...]) -> Phantom:
        phantom = object.__new__(Phantom)
        phantom._shape, phantom._dtype = shape, self._dtype
        return phantom
