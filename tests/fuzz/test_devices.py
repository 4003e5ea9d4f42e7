"""Device names, meshes, and the numbers of the command line."""

import math
from argparse import ArgumentTypeError

import pytest

from parallel_device import InvalidArgumentError
from parallel_device.cli import values
from parallel_device.rules.topology import MAX_DEVICES, Topology
from tests.fuzz.mutator import REFUSED, cases, mutate_json, mutate_text, outcome

WORDS = ["/job:", "/task:1", "device:", "CPU", ",dp=1", "x" * 3000 + "=1,", "4097"]


def some_name(rng):
    """A way to write a name, and its usual form."""
    parts = "/job:w-1", f"/replica:{rng.randrange(3)}", f"/task:{rng.randrange(999)}"
    task = "".join(part for part in parts if rng.random() < 0.5)
    device = f"{rng.choice(['CPU', 'GPU', 'XLA_CPU'])}:{rng.randrange(10**9)}"
    between = rng.choice(["/", "/device:"] if task else ["", "/", "device:", "/device:"])
    written = rng.choice([str, str.lower, str.upper])(task + between + device)
    return written, f"{task}/device:{device}" if task else device


def some_devices(rng):
    """A value of `devices=`, its text, and the mesh and names that it stands for."""
    space = rng.choice(["", " ", "\xa0"])
    axes = rng.sample(["dp", "tp", "x_1", "données"], rng.randint(1, 3))
    mesh = {axis: rng.randint(1, 3) for axis in axes}
    names = tuple(f"CPU:{number}" for number in range(math.prod(mesh.values())))
    match rng.randrange(3):
        case 0:
            return len(names), f"{space}{len(names)}", {"device": len(names)}, names
        case 1:
            text = ",".join(f"{space}{axis}{space}={size}" for axis, size in mesh.items())
            return mesh, text, mesh, names
    written, names = zip(*(some_name(rng) for _ in axes), strict=True)
    return list(written), f",{space}".join(written), {"device": len(names)}, names


def test_devices_are_read_as_written():
    for rng in cases(300):
        devices, text, mesh, names = some_devices(rng)
        assert values.devices(text) == devices
        topology = Topology(devices)
        assert (list(topology.mesh.axes.items()), topology.names) == (list(mesh.items()), names)


def test_damaged_text_is_refused_or_can_be_shown_and_read_again():
    for rng in cases(1500):
        text = mutate_text(rng, some_devices(rng)[1], WORDS)
        if (several := outcome(values.several_devices, text, ArgumentTypeError)) is not REFUSED:
            assert [values.devices(values.show_devices(each)) for each in several] == several


def test_a_damaged_argument_is_refused_or_names_each_device():
    for rng in cases(1000):
        devices = mutate_json(rng, some_devices(rng)[0], [{"x" * 3000: 0}, {"a": 64, "b": 65}])
        if (topology := outcome(Topology, devices, InvalidArgumentError)) is not REFUSED:
            assert 1 <= len(set(topology.labels)) == topology.size <= MAX_DEVICES
            assert Topology(topology.names).names == topology.names


@pytest.mark.parametrize(
    ("read", "least", "most"),
    [(values.seed, 0, 10**18), (values.count, 1, 10**18), (values.seconds, 5e-324, 10**6)],
)
def test_a_damaged_number_is_refused_or_in_range(read, least, most):
    for rng in cases(500):
        number = rng.randint(1, 10**6)
        assert read(f" {number}") == number
        text = mutate_text(rng, str(number))
        if (value := outcome(read, text, ArgumentTypeError)) is not REFUSED:
            assert least <= value <= most and float(value) == float(text.strip())


def test_any_white_space_may_surround_a_number():
    assert values.seed("8\x1c") == values.count("\x1f8") == values.devices("8\x1c") == 8
