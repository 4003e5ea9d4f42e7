import pytest

from parallel_device import InvalidArgumentError
from parallel_device.rules.cores import available_cores
from parallel_device.rules.topology import Topology


def test_the_default_is_one_device_a_core():
    assert Topology(None).size == available_cores()


def test_a_count_too_long_to_print_is_refused_by_its_size():
    with pytest.raises(InvalidArgumentError, match="asks for about 1e8000 devices"):
        Topology({"dp": 10**4000, "tp": 10**4000})
    with pytest.raises(InvalidArgumentError, match=r"at least 1, not about -1e5000$"):
        Topology({"dp": -(10**5000)})


def test_neighbours_are_listed_as_runs():
    assert Topology(8).listing([7, 0, 2, 3, 4, 5, 6]) == "CPU:0, CPU:2-7"


def test_repeated_names_are_told_apart_by_rank():
    listing = Topology(["CPU:0", "CPU:1", "CPU:1"]).listing(range(3))
    assert listing == "CPU:0, CPU:1 (rank 1), CPU:1 (rank 2)"


def test_a_table_of_a_thousand_devices_fits_a_screen():
    topology = Topology(1000)
    for kinds in (2, 1000):
        lines = topology.table((rank, (str(rank % kinds),)) for rank in range(1000)).splitlines()
        assert len(lines) < 20 and max(map(len, lines)) < 100
