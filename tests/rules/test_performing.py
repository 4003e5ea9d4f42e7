"""The short ways give what the long way gives: the same bits, or the same error."""

import itertools
from unittest import mock

import numpy as np
import pytest

from device_thread.errors import InvalidArgumentError
from parallel_device.rules import bundles, performing, trees
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.arrays import LARGE_BYTES
from parallel_device.rules.assertions import AssertReplicated
from parallel_device.rules.exchanges import AllToAll
from parallel_device.rules.movements import AllGather, Broadcast, Gather, Permute, Shift
from parallel_device.rules.neighbours import Halo
from parallel_device.rules.operators import NAMED
from parallel_device.rules.performing import perform
from parallel_device.rules.reductions import AllReduce, Reduce, ReduceScatter, Scan
from parallel_device.rules.rule import QUIET, check, compute
from tests.rules.offers import DTYPES, are_private, cases, offers_of, some_array

ARRAY_DTYPES = [*DTYPES, "float16", "complex64", ">f8", ">i2"]
SHAPES = [(), (0,), (1,), (7,), (2, 0), (3, 5), (2, 1, 3)]
SCALARS = [bool, int, float, complex, np.bool_, np.int8, np.float16, np.float64, np.complex64]
SUM = AllReduce("sum")


@pytest.fixture(autouse=True)
def no_plans(monkeypatch):
    monkeypatch.setattr(performing, "_plans", {})


def the_long_way(offers):
    return compute(check(offers))


def everything_about(leaf):
    if not isinstance(leaf, np.ndarray | np.generic):
        return type(leaf), repr(leaf)
    flags = leaf.flags.writeable, leaf.flags.c_contiguous, leaf.flags.aligned
    return type(leaf), leaf.dtype, leaf.shape, flags, leaf.tobytes()


def outcome(way, offers):
    try:
        QUIET.copy().run(lambda: [job() for job in way(offers)])
    except DisagreementError as error:
        return error.what, error.where, error.sides, error.remedy
    except InvalidArgumentError as error:
        return str(error)
    results = [trees.flatten(offer.result) for offer in offers]
    return [(str(structure), [*map(everything_about, leaves)]) for leaves, structure in results]


def same_both_ways(rule, xs, own=None, change=list):
    """Require that, twice so that a plan may be remembered, and return whether it was refused."""

    def by(way):
        offers = offers_of(rule, xs, own)
        change(offers)
        return outcome(way, offers)

    expected = by(the_long_way)
    assert by(perform) == expected, (rule, xs)
    assert by(perform) == expected, (rule, xs)
    return not isinstance(expected, list)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def some_leaf(rng, form):
    """For a dtype and a shape, an array. For a type, a scalar."""
    if type(form) is not tuple:
        return form(rng.integers(-1, 9) * 1.1)
    dtype, shape = form
    array = some_array(rng, shape, dtype)
    if array.size and array.dtype.kind == "f" and rng.random() < 0.2:
        array.flat[0] = pick(rng, [np.nan, -0.0])  # which of two NaNs wins is not defined
    return array[::-1] if shape and rng.random() < 0.2 else array


def some_trees(rng, count):
    dtypes = [pick(rng, ARRAY_DTYPES) for _ in range(3)]
    forms = [(pick(rng, dtypes), pick(rng, SHAPES)) for _ in range(20)]
    forms += [pick(rng, SCALARS), (dtypes[0], (bundles.SMALL_BYTES + 1,))]
    keys = [rng.permutation(len(forms)).tolist() for _ in range(count)]  # each in its own order
    names = rng.permutation(len(forms)).tolist()
    return [{f"w{names[i]}": some_leaf(rng, forms[i]) for i in order} for order in keys]


def some_rules(rng, count):
    op, axis, root = pick(rng, [*NAMED]), int(rng.integers(-1, 2)), int(rng.integers(count))
    return [
        *map(AllReduce, NAMED),
        *(Reduce(op, root), ReduceScatter(op, axis), Scan(op), AssertReplicated()),
        *(AllGather(axis), Gather(axis, root), Broadcast(root), AllToAll(0, axis)),
        *(Shift(1), Permute(((0, root),)), Halo(2, axis, bool(root))),
    ]


def test_one_leaf_of_any_kind_under_any_rule():
    forms = [*itertools.product(ARRAY_DTYPES, SHAPES), *SCALARS * 2, str, np.str_]
    for (rng, n), form in zip(cases(len(forms)), forms, strict=True):
        xs = [some_leaf(rng, form) for _ in range(n)]
        for rule in some_rules(rng, n):
            same_both_ways(rule, xs)
    assert performing._plans


def test_trees_of_small_leaves_under_any_operator_weights_and_root():
    for rng, n in cases(15):
        xs, weights = some_trees(rng, n), rng.choice([0, 0.3, 7], n).tolist()
        for op in NAMED:
            assert not same_both_ways(AllReduce(op), xs)
        assert not same_both_ways(Reduce(pick(rng, [*NAMED]), int(rng.integers(n))), xs)
        same_both_ways(AllReduce("mean"), xs, weights)
        same_both_ways(Scan("sum"), xs)


@pytest.mark.parametrize("count", [1, 2])
def test_many_small_leaves_are_reduced_as_a_few_private_bundles(count):
    leaves = 2 * LARGE_BYTES // bundles.SMALL_BYTES + bundles.FEWEST
    xs = [list(x) for x in np.random.default_rng(0).random((count, leaves, 512))]
    assert not same_both_ways(SUM, xs)
    offers = offers_of(SUM, xs)
    with mock.patch.object(AllReduce, "compute", wraps=SUM.compute) as computing:
        assert perform(offers) == []
    assert computing.call_count == 3
    assert are_private(offers[0].result, xs[0])


@pytest.mark.parametrize(
    "odd", [np.ones(2), np.ones((3, 1)), np.ones(3, "int64"), np.ones(3, ">f8"), 1.0, [np.ones(3)]]
)
@pytest.mark.parametrize("rule", [SUM, Reduce("sum", 1)])
def test_a_member_with_another_leaf_is_refused_in_the_same_words(rule, odd):
    x = np.ones(3)
    for usual, other in (x, odd), ([x] * 6, [x] * 5 + [odd]):
        assert not same_both_ways(rule, [usual] * 3)
        assert same_both_ways(rule, [usual, usual, other])


def test_leaves_that_differ_are_refused_even_if_their_bundles_are_alike():
    tree = [np.ones(length) for length in range(1, 6)]
    assert same_both_ways(SUM, [tree, tree[::-1]])
    assert same_both_ways(SUM, [tree, tuple(tree)])


def test_an_unfit_leaf_among_bundled_ones_is_named_by_its_own_path():
    assert same_both_ways(SUM, [[np.ones(3)] * 5 + ["text"]] * 2)


@pytest.mark.parametrize("x", [np.ones(3), 1.5, [np.ones(3)] * 5], ids=["array", "float", "tree"])
@pytest.mark.parametrize("field", [("rule", AllReduce("max")), ("label", "other"), ("own", 2.0)])
def test_a_member_that_makes_another_call_is_refused_in_the_same_words(x, field):
    rule = AllReduce("mean")
    assert not same_both_ways(rule, [x] * 3)
    assert same_both_ways(rule, [x] * 3, change=lambda offers: setattr(offers[2], *field))


def test_members_may_give_different_kinds_of_scalar():
    for xs in itertools.permutations([1, 2.5, True, np.float64(3), np.array(4.0)], 2):
        same_both_ways(SUM, xs)
        same_both_ways(SUM, [[np.ones(3)] * 4 + [x] for x in xs])


TIMES = np.ones(2, "m8[s]")


@pytest.mark.parametrize(
    ("passes", "is_refused"),
    [
        ((AllGather(0), [1, 2]), (AllGather(0), [1, 2**64])),
        ((AllGather(0), [1, 2**63]), (AllGather(0), [-1, 2**63])),
        ((SUM, [TIMES] * 2), (SUM, [np.ones(2, "M8[s]")] * 2)),
        ((SUM, [TIMES] * 2), (AllReduce("prod"), [TIMES] * 2)),
        ((SUM, [1.0] * 2), (SUM, ["text"] * 2)),
        ((AllGather(1), [np.ones((2, 2))] * 2), (AllGather(1), [np.ones(4)] * 2)),
    ],
)
def test_a_remembered_plan_lets_no_other_call_through(passes, is_refused):
    assert not same_both_ways(*passes)
    assert same_both_ways(*is_refused)


@pytest.mark.parametrize("rule", [AllToAll(0, 0), Halo(1, 0, True)])
def test_a_plan_for_one_size_of_group_is_not_used_for_another(rule):
    for count in 2, 3, 1:
        assert not same_both_ways(rule, [np.arange(6) + rank for rank in range(count)])


def test_a_repeated_call_is_checked_once_and_only_so_many_plans_are_kept():
    with mock.patch.object(AllReduce, "check", wraps=SUM.check) as checking:
        for _ in range(3):
            perform(offers_of(SUM, [np.ones(3)] * 2))
    assert checking.call_count == 1
    for length in range(performing._MOST_PLANS + 1):
        perform(offers_of(SUM, [np.ones(length)]))
    assert len(performing._plans) <= performing._MOST_PLANS
