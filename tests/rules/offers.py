"""Holding a collective by hand, with no devices, and the seeded values that the sweeps use."""

import numpy as np

from parallel_device.rules import trees
from parallel_device.rules.exchanges import as_counts
from parallel_device.rules.rule import QUIET, Offer, check, compute

DTYPES = ["bool", "int8", "uint64", "float32", "float64", "complex128"]


def offers_of(rule, xs, own=None):
    """An offer for each member's tree in `xs`."""
    owns = [as_counts(each) if type(each) is list else each for each in own or [None] * len(xs)]
    return [
        Offer(rule, None, *trees.flatten_data(x, "x"), own=each)
        for x, each in zip(xs, owns, strict=True)
    ]


def finish(offers):
    """Each member's result. The jobs run last to first, since any order must do."""

    def hold():
        for job in reversed(compute(check(offers))):
            job()

    QUIET.copy().run(hold)
    return [offer.result for offer in offers]


def run(rule, xs, own=None):
    return finish(offers_of(rule, xs, own))


def cases(count=40):
    """A generator and a group size for each case of a sweep."""
    return [(np.random.default_rng(seed), seed % 5 + 1) for seed in range(count)]


def some_shape(rng):
    """A shape that may be empty, and one of its axes, counted from either end."""
    shape = tuple(rng.integers(0, 6, rng.integers(1, 4)).tolist())
    return shape, int(rng.integers(-len(shape), len(shape)))


def some_array(rng, shape, dtype="float64"):
    """An array in C or Fortran order."""
    values = rng.uniform(0, 9, shape)
    if dtype == "bool":
        values = values > 4
    elif dtype == "complex128":
        values = values + 1j * rng.uniform(0, 9, shape)
    return np.array(values, dtype, order=rng.choice(["C", "F"]))


def alike(rng, count, dtype=None):
    """Arrays of one shape and dtype, and one of their axes."""
    shape, axis = some_shape(rng)
    dtype = dtype or rng.choice(DTYPES)
    return [some_array(rng, shape, dtype) for _ in range(count)], axis


def ragged(rng, count):
    """Arrays of one dtype whose lengths differ along one axis, and that axis."""
    shape, axis = some_shape(rng)
    dtype, xs = rng.choice(DTYPES), []
    for _ in range(count):
        lengths = list(shape)
        lengths[axis] = rng.integers(0, 5)
        xs.append(some_array(rng, lengths, dtype))
    return xs, axis


def bits(values):
    """What equal arrays must share. `None` stays as it is."""
    return [None if x is None else (x.dtype, x.shape, x.tobytes()) for x in values]


def are_private(results, xs):
    """Whether nobody can change the results: not through them, nor by writing to an input."""
    given = [y for y in results if y is not None]
    return not any(y.flags.writeable or np.shares_memory(x, y) for x in xs for y in given)
