import numpy as np
import pytest

from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.assertions import AssertReplicated, Barrier, differences
from parallel_device.rules.rule import check, compute
from tests.rules.offers import cases, offers_of, run


def is_replicated(xs):
    computation = check(offers_of(AssertReplicated(), xs))
    try:
        compute(computation)
    except DisagreementError:
        return False
    return True


def test_barrier_gives_nothing():
    assert run(Barrier(), [0] * 3) == [None] * 3


def test_replicas_are_equal_arrays_in_which_nan_equals_nan():
    seen = set()
    for rng, n in cases(80):
        xs = [rng.choice([np.nan, 1.0], 2, p=[0.8, 0.2]) for _ in range(n)]
        expected = all(np.array_equal(x, xs[0], equal_nan=True) for x in xs)
        assert is_replicated(xs) == expected
        seen.add(expected)
    assert seen == {False, True}


def test_compute_names_the_first_element_that_differs():
    xs = [{"a": 1, "w": np.array([[1, 2], [last, last]])} for last in (3, 3, 4)]
    computation = check(offers_of(AssertReplicated(), xs))
    with pytest.raises(DisagreementError, match="2 of 4 elements differ") as raised:
        compute(computation)
    error = raised.value
    assert (error.what, error.where) == ("value of element [1, 0]", 'x["w"]')
    assert error.sides == ["3", "3", "4"]


def test_check_refuses_replicas_of_different_shapes():
    with pytest.raises(DisagreementError, match="one shape on every device"):
        check(offers_of(AssertReplicated(), [np.ones(2), np.ones(1)]))


@pytest.mark.parametrize("xs", [[b"a", b"a\0"], [2**70, 2**70 + 1]])
def test_python_scalars_compare_as_themselves(xs):
    assert not is_replicated(xs) and is_replicated([xs[1]] * 2)


def test_records_differ_where_any_field_does():
    a = np.zeros(3, [("id", int), ("at", float, 2)])
    a["at"][0] = np.nan
    b = a.copy()
    b["at"][2, 1] = 1
    assert differences(a, b).tolist() == [False, False, True]
