import math

import pytest

from parallel_device import InvalidArgumentError
from parallel_device.simulation.cluster import units

TIME, RATE, FLOPS = units.seconds, units.bytes_per_second, units.flops_per_second


@pytest.mark.parametrize(
    ("read", "value", "spellings"),
    [
        (TIME, 5e-6, ["5us", " 5  US ", "5 \xb5s", "5\xa0\u03bcs", "5000 ns", "5e-6", ".005 ms"]),
        (TIME, 5e-6, ["5 usec", "5 microseconds", "+5_000 ns"]),
        (RATE, 50e9, ["50GB/s", "50 GBps", "400 Gbps", "400 gbps", "400 Gbit / s", "50 GB/S"]),
        (RATE, 50e9, ["400 gigabits per second", "50 GBYTES/SEC", "50000 MB/s"]),
        (RATE, 1.1e9, ["1.1 GB/s", "8.8 Gbit/s", "1100 MB/s"]),
        (RATE, 4.1e9, ["4.1 GB/s", "32.8 Gbps"]),
        (RATE, 2**30, ["1 GiB/s", "8 Gibit/s"]),
        (FLOPS, 3e14, ["300 TFLOP/s", "300 tflops", "0.3 PFLOPS", "300 teraflops"]),
    ],
)
def test_every_spelling_gives_the_same_float(read, value, spellings):
    assert [read(text, "x") for text in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("read", "cause", "values"),
    [
        (RATE, "bits or bytes", ["25 gb/s", "25 Gb/s", "25 GBPS", "25 gB/s"]),
        (RATE, "not a rate", ["25 GB", "25 Gbit"]),
        (RATE, "comma", ["1,5 GB/s", "1,000 MB/s"]),
        (RATE, "unknown unit", ["25 G", "5 us", "1 000 MB/s", "1.000.000 B/s"]),
        (RATE, "unknown unit", ["400 Gb\u0131t/s", "400 GB\u0130T/S"]),
        (RATE, "cannot be read", ["10⁹ B/s", "1½ GB/s", "1e999 B/s", "1e308 TB/s", 10**400]),
        (TIME, "cannot be read", ["", "us", "nan", True, None, [1], "1" * 10**6]),
        (TIME, "more than 0", [0, -1, "-5 us", "0 s", math.inf, math.nan, "1e-999999999 s"]),
        (FLOPS, "unknown unit", ["3 TFLOP", "3 GB/s"]),
    ],
)
def test_a_bad_quantity_names_its_key_and_cause(read, cause, values):
    for value in values:
        with pytest.raises(InvalidArgumentError, match=f"^key = .*{cause}"):
            read(value, "key")
