"""Making and comparing the arrays of the data tests."""

import numpy as np

LARGE = (2 << 20) // 8 + 1001
MESSAGE_LIMIT = 10_000  # that a sender may have unread
"""This many float64 are just over 2 MiB, where even a copy is cut into slices."""

LAYOUTS = {
    "C": lambda x: x.copy(),
    "Fortran": lambda x: x.copy(order="F"),
    "strided": lambda x: np.stack([x, x], axis=-1, dtype=x.dtype)[..., 0],
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x,
}


def draw(rng, shape, dtype):
    """Random values: floats of many sizes, so that the order of a sum shows in its bits."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, shape, dtype.newbyteorder("="), endpoint=True)
        return np.asarray(values).astype(dtype)
    real, imaginary = rng.normal(size=(2, *shape)) * 10 ** rng.uniform(-2, 1, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def assert_same(actual, expected, context=""):
    """The same containers, types, dtypes, shapes and bits."""
    __tracebackhide__ = True
    where = (context, actual, expected)
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        assert_same(list(actual.values()), list(expected.values()), context)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, context)
    elif isinstance(expected, np.ndarray | np.generic):
        has_same_bits = actual.tobytes() == expected.tobytes()
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert has_same_bits, where
    else:
        assert actual == expected, where


def assert_mentions(error, *phrases):
    """The message of a caught error has all the phrases."""
    __tracebackhide__ = True
    assert [phrase for phrase in phrases if phrase not in str(error)] == [], str(error)
