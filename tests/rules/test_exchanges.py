"""Skipping empty pieces changes no result, and keeps the cost in line with the data."""

import numpy as np
import pytest

from parallel_device.rules.exchanges import AllToAll, as_counts, as_lengths, even
from parallel_device.rules.neighbours import Route
from tests.host.test_growth import peak_allocation
from tests.rules.offers import are_private, bits, cases, finish, offers_of, run, some_array


def by_every_piece(xs, counts, split, concat):
    pieces = [np.split(x, np.cumsum(row), split) for x, row in zip(xs, counts, strict=True)]
    return [
        np.concatenate([row[i] for row in pieces], concat, dtype=xs[0].dtype)
        for i in range(len(xs))
    ]


def sparse_counts(rng, count):
    return (rng.integers(1, 4, (count, count)) * (rng.random((count, count)) < 0.3)).tolist()


def test_even_counts_are_those_of_array_split_without_the_zeros():
    for length, size in np.ndindex(9, 6):
        lengths = [len(piece) for piece in np.array_split(range(length), size + 1)]
        counts = even(length, size + 1)
        assert as_lengths(counts, size + 1) == lengths
        assert counts == as_counts(lengths)
        assert 0 not in counts.values()


@pytest.mark.parametrize("width", [0, 3, 9000], ids=["empty", "small", "large"])
@pytest.mark.parametrize(("split", "concat"), [(0, 0), (1, 1), (0, 1), (1, 0)])
def test_members_that_cut_alike_get_their_pieces_though_most_are_empty(split, concat, width):
    for rng, n in cases(10):
        counts, dtype, xs = sparse_counts(rng, n)[:1] * n, rng.choice(["float64", ">i4"]), []
        for _ in range(n):
            shape = [width + (split != concat and width and int(rng.integers(3)))] * 2
            shape[split] = sum(counts[0])
            xs.append(some_array(rng, shape, dtype))
        ys = run(AllToAll(split, concat), xs, counts)
        assert bits(ys) == bits(by_every_piece(xs, counts, split, concat))
        assert are_private(ys, xs)
        assert all(y.flags.c_contiguous for y in ys)


def test_a_route_gives_each_member_its_rows_and_says_who_sent_them():
    for rng, n in cases(20):
        counts = sparse_counts(rng, 2 * n)
        xs = [some_array(rng, (sum(row), 2)) for row in counts]
        offers = offers_of(Route(0, 0), xs, counts)
        assert bits(finish(offers)) == bits(by_every_piece(xs, counts, 0, 0))
        senders = [[*as_counts(column).items()] for column in np.transpose(counts).tolist()]
        assert [[*offer.reply.items()] for offer in offers] == senders


@pytest.mark.parametrize("case", ["alike", "ragged", "route"])
def test_a_few_numbers_from_each_member_take_memory_in_proportion_to_the_group(case):
    def peak(size):
        xs = [np.ones(2 + (case == "ragged" and i % 2)) for i in range(size)]
        own = [{(i + 1) % size: 2} for i in range(size)] if case == "route" else None
        offers = offers_of((Route if own else AllToAll)(0, 0), xs, own)
        return peak_allocation(lambda: finish(offers))

    assert peak(800) < 16 * peak(100)
