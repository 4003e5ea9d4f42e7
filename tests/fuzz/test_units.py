"""Quantities with units."""

import math
from functools import partial

from parallel_device import InvalidArgumentError
from parallel_device.simulation.cluster import units
from tests.fuzz.mutator import REFUSED, VALUES, cases, mutate_text, outcome

TIME, RATE, FLOPS = (
    partial(read, name="x")
    for read in (units.seconds, units.bytes_per_second, units.flops_per_second)
)
# Each unit is a power of ten times a power of two, and a float takes the latter without rounding.
UNITS = [
    (TIME, "ms", -3, 1),
    (TIME, "µs", -6, 1),
    (TIME, "nanoseconds", -9, 1),
    (RATE, "GB/s", 9, 1),
    (RATE, "Gbit/s", 9, 1 / 8),
    (RATE, "Mbps", 6, 1 / 8),
    (RATE, "MiB/s", 0, 2**20),
    (FLOPS, "TFLOP/s", 12, 1),
]
WORDS = [*"GKbBsp", "e308", "bit", "/s", "us", "flops"]


def test_a_quantity_equals_the_literal_with_that_exponent():
    for rng in cases(1000):
        read, unit, power, factor = rng.choice(UNITS)
        number = f"{rng.randrange(1, 1000)}.{rng.randrange(1000)}"
        space = rng.choice(["", " ", "\t", "\xa0", "\u202f"])
        assert read(space + number + space + unit + space) == float(f"{number}e{power}") * factor


def test_a_damaged_quantity_is_refused_or_positive():
    accepted = 0
    for rng in cases(3000):
        read, unit, _, _ = rng.choice(UNITS)
        value = outcome(read, mutate_text(rng, f"1.5 {unit}", WORDS), InvalidArgumentError)
        if value is not REFUSED:
            assert 0 < value < math.inf
            accepted += 1
    assert accepted > 100


def test_a_foreign_letter_in_a_unit_never_changes_the_value():
    letters = [letter for letter in map(chr, range(0xA1, 0x250)) if letter.swapcase().isascii()]
    for read, unit, _, _ in UNITS:
        for at in range(1, len(unit)):
            for letter in (*letters, "\u0130", "\u212a"):
                text = f"8 {unit[:at]}{letter}{unit[at + 1 :]}"
                assert outcome(read, text, InvalidArgumentError) in (REFUSED, read(f"8 {unit}"))


def test_a_value_of_any_type_is_refused_or_kept():
    for value in VALUES:
        seconds = outcome(TIME, value, InvalidArgumentError)
        assert seconds is REFUSED or seconds == float(value)
