import itertools

import numpy as np
import pytest

from parallel_device.rules import aliasing
from parallel_device.rules.aliasing import AddressBook


def random_view(rng, memory):
    """A few elements, or none, of the memory as a matrix of some width and dtype."""
    matrix = memory.view(rng.choice(["u1", "u2"])).reshape(-1, rng.choice([24, 24, 24, 36]))
    for _ in range(2):
        start, step = rng.integers(len(matrix)), rng.choice([1, 1, -1, 2])
        matrix = matrix[start::step][: rng.choice([0, 1, 1, 1, 2, 2, 3, 99])].T
    return matrix


def test_the_book_finds_the_arrays_that_share_an_element(monkeypatch):
    monkeypatch.setattr(aliasing, "_FEW", 2)
    rng, memory = np.random.default_rng(0), np.empty(720, "u1")
    for count in range(0, 60, 4):
        views = [random_view(rng, memory) for _ in range(count)]
        book = AddressBook(views)
        for view in [*views, memory, random_view(rng, memory)]:
            expected = [i for i, other in enumerate(views) if np.shares_memory(view, other)]
            assert book.overlapping(view) == expected
        pairs = itertools.combinations(range(count), 2)
        shared = [(i, j) for i, j in pairs if np.shares_memory(views[i], views[j])]
        assert book.first_overlap() == min(shared, key=lambda pair: pair[::-1], default=None)


APART = {
    "rows": list(np.empty((400, 4))),
    "columns": list(np.empty((4, 400)).T),
    "columns, upside down": list(np.empty((4, 400))[::-1].T),
    "columns of two matrices": [*np.empty((4, 300)).T, *np.empty((4, 100)).T],
    "pairs of columns": list(np.empty((4, 200, 2)).transpose(1, 2, 0)),
    "tiles": [tile for band in np.vsplit(np.empty((40, 40)), 20) for tile in np.hsplit(band, 20)],
}


@pytest.mark.parametrize("views", APART.values(), ids=APART)
def test_few_are_near_any_of_many_views_that_lie_apart(views):
    book = AddressBook(views)
    assert max(len(book.near(view)) for view in views) <= 16
    assert not book.near(np.empty(1000))


def test_any_two_arrays_in_foreign_memory_may_alias():
    foreign = [np.frombuffer(bytearray(8)) for _ in range(2)]
    assert aliasing.may_alias(*foreign) and not aliasing.may_alias(foreign[0], np.empty(1))
