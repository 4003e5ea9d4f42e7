"""The values of `--fault`."""

import math
from argparse import ArgumentTypeError

import pytest

from parallel_device.cli.fault_flags import fault
from parallel_device.simulation import Corrupt, Delay, Fail, Hang, Slow, SlowLink
from tests.fuzz.mutator import MAX_MESSAGE, REFUSED, cases, mutate_text, outcome

WORDS = ["rank", ",step=1", "factor", "slow", "SystemExit", "ExceptionGroup", "print", "__doc__"]


def some_fault(rng):
    """A fault and a way to write it."""
    rank, step, call, n = (rng.randrange(1, 1000) for _ in range(4))
    when = dict(rng.sample([("step", step), ("call", call)], rng.randrange(3)))
    name, made, settings = rng.choice(
        [
            ("fail", Fail(rank, **when, error=OSError), when | {"error": "OSError"}),
            ("Delay", Delay(rank, n / 1000, **when), when | {"seconds": f"{n}ms"}),
            ("hang", Hang(rank, **when), when),
            ("CORRUPT", Corrupt(rank, **when), when),
            ("slow", Slow(rank, n / 8), {"factor": n / 8}),
            (rng.choice(["slow-link", "slow_link", "SlowLink"]), SlowLink(rank, n), {"factor": n}),
        ]
    )
    space = rng.choice(["", " "])
    parts = [f"{space}{key}{space}={value}" for key, value in {"rank": rank, **settings}.items()]
    return made, f"{name}:{','.join(rng.sample(parts, len(parts)))}"


def test_a_fault_is_read_as_written():
    for rng in cases(300):
        made, text = some_fault(rng)
        assert fault(text) == made


def test_a_damaged_fault_is_refused_or_fit_to_inject_and_to_print():
    for rng in cases(1500):
        made = outcome(fault, mutate_text(rng, some_fault(rng)[1], WORDS), ArgumentTypeError)
        if made is not REFUSED:
            assert len(repr(made)) < MAX_MESSAGE
            assert all(0 <= x < math.inf for key, x in vars(made).items() if key != "error")


def test_a_number_has_up_to_18_digits():
    assert fault(f"hang:rank=0,call={10**18 - 1}").call == 10**18 - 1
    with pytest.raises(ArgumentTypeError, match="call must be a whole number of up to 18 digits"):
        fault(f"hang:rank=0,call={10**18}")
