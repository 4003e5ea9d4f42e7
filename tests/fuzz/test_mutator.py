"""The fuzz tests can fail."""

import pytest

from parallel_device import InvalidArgumentError
from tests.fuzz.mutator import cases, mutate_text, outcome


def trusts_isdigit(text):
    return int(text) if len(text) < 9 and text.isdigit() else 0


def quotes_everything(text):
    raise InvalidArgumentError(f"cannot read {text!r}")


def quotes_raw(text):
    raise InvalidArgumentError(f"cannot read {text[:9]}")


@pytest.mark.parametrize("parse", [trusts_isdigit, quotes_everything, quotes_raw])
def test_a_planted_fault_is_found(parse):
    with pytest.raises((ValueError, AssertionError), match="The input: "):
        for rng in cases(2000):
            outcome(parse, mutate_text(rng, "12"), InvalidArgumentError)
