import numpy as np
import pytest

from device_thread.errors import InvalidArgumentError
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.exchanges import AllToAll, checked_counts
from parallel_device.rules.mesh import Group
from parallel_device.rules.movements import (
    AllGather,
    Broadcast,
    Gather,
    Permute,
    Scatter,
    Shift,
    checked_pairs,
)
from parallel_device.rules.rule import check
from tests.rules.offers import alike, are_private, bits, cases, offers_of, ragged, run

THREE = Group([0, 1, 2])


def gives(rule, xs, expected, own=None):
    ys = run(rule, xs, own)
    return bits(ys) == bits(expected) and are_private(ys, xs)


def test_broadcast_gives_everybody_the_roots_value():
    for rng, n in cases():
        (xs, _), root = ragged(rng, n), rng.integers(n)
        assert gives(Broadcast(root), xs, [xs[root]] * n)


def test_only_the_roots_tree_counts():
    assert run(Broadcast(1), [(), {"name": "text", "n": 3}]) == [{"name": "text", "n": 3}] * 2


def test_scatter_splits_the_roots_value():
    for rng, n in cases():
        (xs, axis), root = ragged(rng, n), rng.integers(n)
        assert gives(Scatter(root, axis), xs, np.array_split(xs[root], n, axis))


def test_all_gather_concatenates_for_everybody():
    for rng, n in cases():
        xs, axis = ragged(rng, n)
        assert gives(AllGather(axis), xs, [np.concatenate(xs, axis)] * n)


def test_gather_concatenates_for_the_root():
    for rng, n in cases():
        (xs, axis), root = ragged(rng, n), rng.integers(n)
        whole = np.concatenate(xs, axis)
        assert gives(Gather(axis, root), xs, [whole if i == root else None for i in range(n)])


@pytest.mark.parametrize("xs", [[1, 2], [1, 2.5], ["a", "bcd"], [np.int8(1), np.int8(2)]])
def test_all_gather_stacks_scalars(xs):
    assert bits(run(AllGather(0), xs)) == bits([np.array(xs)] * 2)


def test_all_to_all_gives_member_i_everybodys_piece_i():
    for rng, n in cases():
        xs, concat = ragged(rng, n)
        split = int(rng.integers(xs[0].ndim))
        pieces = [np.array_split(x, n, split) for x in xs]
        expected = [np.concatenate([row[i] for row in pieces], concat) for i in range(n)]
        assert gives(AllToAll(split, concat), xs, expected)


def test_all_to_all_cuts_each_members_own_counts():
    for rng, n in cases():
        xs, axis = ragged(rng, n)
        counts = [rng.multinomial(x.shape[axis], [1 / n] * n).tolist() for x in xs]
        pieces = [np.split(x, np.cumsum(row), axis) for x, row in zip(xs, counts, strict=True)]
        expected = [np.concatenate([row[i] for row in pieces], axis) for i in range(n)]
        assert gives(AllToAll(axis, axis), xs, expected, counts)


def test_pieces_that_are_joined_along_another_axis_must_be_cut_alike():
    with pytest.raises(DisagreementError) as raised:
        check(offers_of(AllToAll(0, 1), [np.ones((2, 1))] * 2, [[2, 0], None]))
    assert raised.value.sides == ["counts=[2, 0]", "counts=[1, 1]"]


def test_permute_follows_its_pairs_and_gives_the_rest_zeros():
    for rng, n in cases():
        xs, _ = ragged(rng, n)
        pairs = rng.permuted([range(n)] * 2, axis=1).T[: rng.integers(n + 1)].tolist()
        expected = [np.zeros_like(x) for x in xs]
        for source, destination in pairs:
            expected[destination] = xs[source]
        assert gives(Permute(tuple(map(tuple, pairs))), xs, expected)


def test_shift_goes_round_the_ring():
    for rng, n in cases():
        (xs, _), offset = alike(rng, n), int(rng.integers(-7, 8))
        assert gives(Shift(offset), xs, [xs[(i - offset) % n] for i in range(n)])


@pytest.mark.parametrize("rule", [Shift(1), Permute(())])
def test_lengths_may_differ_but_not_the_number_of_axes(rule):
    with pytest.raises(DisagreementError, match="same number of axes"):
        check(offers_of(rule, [np.ones(2), np.ones((2, 1))]))


def test_pairs_compare_equal_in_any_order():
    assert checked_pairs([(1, 2), (0, 1)], THREE) == ((0, 1), (1, 2))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([0, 1], "must be a list of"),
        ([(0, 3)], "destination=3 is not in a group of 3"),
        ([(0, 1), (0, 2)], "the source 0 twice"),
        (iter(lambda: (0, 1), None), "twice"),
    ],
)
def test_bad_pairs_are_refused(pairs, message):
    with pytest.raises(InvalidArgumentError, match=message):
        checked_pairs(pairs, THREE)


@pytest.mark.parametrize(
    ("counts", "message"),
    [([2, 2], "must list 3 lengths"), ([5, -1, 0], "at least 0"), ([1, 1, 1], "adds up to 3")],
)
def test_counts_must_cut_the_leaf_exactly(counts, message):
    assert checked_counts(np.array([1, 0, 3]), THREE, 0, [np.ones(4)], None) == {0: 1, 2: 3}
    with pytest.raises(InvalidArgumentError, match=message):
        checked_counts(counts, THREE, 0, [np.ones(4)], None)
