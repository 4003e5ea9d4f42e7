"""The arithmetic of Cartesian communicators. Ranks lie on a grid in row-major order."""

import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

from ._buffers import of_length
from ._constants import PROC_NULL, error, integer


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Fill the zeros in `dims` with factors of `nnodes`, as close to each other as can be."""
    given = [0] * int(dims) if isinstance(dims, Integral) else list(map(integer, dims))  # type: ignore[arg-type]
    free, rest = divmod(integer(nnodes), math.prod(filter(None, given)))
    is_valid = free > 0 and not rest and min(given, default=0) >= 0
    ways = list(_factorings(free, given.count(0), free)) if is_valid else []
    if not ways:
        raise error("ERR_DIMS", f"{nnodes} ranks cannot be laid out as dims={given}.")
    # Of those with the same spread, MPICH takes the one whose least factors are greatest.
    best = iter(max(ways, key=lambda way: (way[-1] - way[0] if way else 0, way[::-1])))
    return [length or next(best) for length in given]


def checked_grid(dims: Sequence[int], periods: Any, size: int) -> tuple[list[int], list[int]]:
    """The arguments of `Create_cart`, on a communicator of `size`."""
    lengths = [integer(dims[axis]) for axis in range(len(dims))]
    if periods is None or isinstance(periods, bool):
        periods = [periods] * len(lengths)
    flags = [int(bool(flag)) for flag in of_length(periods, len(lengths))]
    if min(lengths, default=1) < 1:
        raise error("ERR_DIMS", f"dims={lengths} must all be positive. Use MPI.Compute_dims.")
    if math.prod(lengths) > size:
        raise error("ERR_ARG", f"dims={lengths} needs {math.prod(lengths)} ranks, of {size}.")
    return lengths, flags


def coordinates(rank: int, dims: list[int]) -> list[int]:
    """Where a rank lies."""
    return [rank // math.prod(dims[axis + 1 :]) % length for axis, length in enumerate(dims)]


def rank_at(coords: list[int], dims: list[int], periods: list[int]) -> int:
    """Who lies there. Beyond an edge that does not wrap round, that is PROC_NULL."""
    rank = 0
    for place, length, wraps in zip(coords, dims, periods, strict=True):
        if not wraps and not 0 <= place < length:
            return PROC_NULL
        rank = rank * length + place % length
    return rank


def _factorings(number: int, count: int, most: int) -> Iterator[tuple[int, ...]]:
    """All ways to write `number` as `count` factors of up to `most`, largest first."""
    if number == 1:
        yield (1,) * count
    elif count:
        small = [factor for factor in range(1, math.isqrt(number) + 1) if not number % factor]
        for factor in {*small, *(number // each for each in small)}:
            if 1 < factor <= most:
                for rest in _factorings(number // factor, count - 1, factor):
                    yield factor, *rest
