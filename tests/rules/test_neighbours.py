import numpy as np
import pytest

from device_thread.errors import InvalidArgumentError
from parallel_device.rules.exchanges import as_lengths
from parallel_device.rules.mesh import Group
from parallel_device.rules.neighbours import (
    Halo,
    Route,
    RouteBack,
    checked_destinations,
    require_rows,
)
from parallel_device.rules.rule import check
from tests.rules.offers import are_private, bits, cases, finish, offers_of, ragged, run, some_array


@pytest.mark.parametrize("periodic", [False, True])
def test_halo_gives_each_member_its_part_of_the_padded_whole(periodic):
    for rng, n in cases(80):
        (xs, axis), width = ragged(rng, n), int(rng.integers(8))
        whole = np.moveaxis(np.concatenate(xs, axis), axis, 0)
        if periodic and not len(whole):
            continue
        widths = [(width, width)] + [(0, 0)] * (whole.ndim - 1)
        padded = np.moveaxis(np.pad(whole, widths, "wrap" if periodic else "constant"), 0, axis)
        starts = np.cumsum([0, *(x.shape[axis] for x in xs)])
        expected = [
            padded.take(range(starts[i], starts[i + 1] + 2 * width), axis) for i in range(n)
        ]
        ys = run(Halo(width, axis, periodic), xs)
        assert bits(ys) == bits(expected) and are_private(ys, xs)


def test_a_periodic_halo_needs_something_to_repeat():
    with pytest.raises(InvalidArgumentError, match="in halo, x is empty on every device"):
        check(offers_of(Halo(1, 0, True), [np.ones(0)] * 2))


def test_route_says_how_many_rows_came_from_whom_and_back_undoes_it():
    for rng, n in cases():
        counts = rng.integers(0, 4, (n, n))
        xs = [some_array(rng, (row.sum(), 2)) for row in counts]
        to = np.concatenate([np.repeat(range(n), row) for row in counts])
        offers = offers_of(Route(0, 0), xs, counts.tolist())
        ys, replies = finish(offers), [offer.reply for offer in offers]
        assert bits(ys) == bits(np.concatenate(xs)[to == i] for i in range(n))
        assert [as_lengths(reply, n) for reply in replies] == counts.T.tolist()
        assert bits(run(RouteBack(0, 0, 1), ys, replies)) == bits(xs)


@pytest.mark.parametrize(
    ("to", "message"),
    [([0.0], "integer array"), ([[0]], "integer array"), ([0, 2], r"to\[1\]=2 is not in a group")],
)
def test_destinations_are_places_in_the_group(to, message):
    assert checked_destinations([1, 0], Group([4, 5])).tolist() == [1, 0]
    with pytest.raises(InvalidArgumentError, match=message):
        checked_destinations(to, Group([4, 5]))


def test_every_leaf_needs_a_row_for_each_destination():
    with pytest.raises(InvalidArgumentError, match=r"x is float64\[2\], but must have 3 rows"):
        require_rows([np.ones(2)], None, 3, "`to` has that many")
