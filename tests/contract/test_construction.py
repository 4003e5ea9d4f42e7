"""Counts, names and meshes."""

import sys

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import assert_mentions
from tests.freeing import FREE_THREADED


def test_a_count_gives_numbered_cpus(make_device):
    device = make_device(np.int64(3))
    assert len(device) == 3
    assert device.names == ("CPU:0", "CPU:1", "CPU:2")
    assert device.unpack(device.device_ids) == [0, 1, 2]
    assert device.collect(pdev.device_name) == list(device.names)


def test_names_are_read_in_any_case_and_may_repeat(make_device):
    device = make_device(["cpu:3", "/Job:j/REPLICA:0/task:1/device:cpu:1", "CPU:3"])
    assert device.names == ("CPU:3", "/job:j/replica:0/task:1/device:CPU:1", "CPU:3")
    assert device.collect(pdev.rank) == [0, 1, 2]


def test_names_print_short_when_they_share_a_task(make_device):
    device = make_device([f"/job:j/replica:0/task:1/device:CPU:{i}" for i in (0, 1)])
    assert "{CPU:0: 0, CPU:1: 1}" in repr(device.device_ids)


def test_a_mesh_has_row_major_ranks(make_device):
    device = make_device({"dp": 2, "tp": 3})
    assert (len(device), device.mesh) == (6, {"dp": 2, "tp": 3})
    places = device.collect(lambda: (pdev.rank("dp"), pdev.rank("tp")))
    assert places == [divmod(rank, 3) for rank in range(6)]
    assert device.collect(lambda: (pdev.size(), pdev.size("dp"), pdev.size("tp")))[5] == (6, 2, 3)


def test_devices_of_different_sizes_coexist(make_device):
    two, eight = make_device(2), make_device(8)
    assert two.collect(pdev.all_reduce, 1) == [2] * 2
    two.close()
    three = make_device(3)
    assert eight.collect(pdev.all_reduce, 1) == [8] * 8
    assert three.collect(pdev.all_reduce, 1) == [3] * 3


@pytest.mark.parametrize(
    ("argument", "value", "shown"),
    [
        ("devices", 0, "0"),
        ("devices", -2, "-2"),
        ("devices", 4097, "4096"),
        ("devices", 2.0, "2.0"),
        ("devices", True, "True"),
        ("devices", "CPU:0", "list of names"),
        ("devices", [], "0"),
        ("devices", ["CPU"], "'CPU'"),
        ("devices", [0, 1], "not a device name"),
        ("devices", {}, "mesh"),
        ("devices", {"dp": 0}, "'dp'"),
        ("devices", {"dp": 100, "tp": 100}, "10000"),
        ("placement", "loud", "'loud'"),
        ("seed", -1, "-1"),
        ("blas_threads", 0, "0"),
        ("grace", "soon", "'soon'"),
        ("in_flight_limit", -1, "-1"),
        ("initializer", 3, "3"),
    ],
)
def test_bad_values_are_refused_by_name(make_device, argument, value, shown):
    with pytest.raises(pdev.InvalidArgumentError) as caught:
        make_device(**{"devices": 2, argument: value})
    assert_mentions(caught.value, argument, shown)


def test_threads_refuse_a_type_that_they_cannot_run():
    with pytest.raises(pdev.InvalidArgumentError, match="GPU:0"):
        pdev.ParallelDevice(["CPU:0", "GPU:0"])


def test_devices_have_a_gil_only_if_python_was_built_with_one(make_device):
    def has_gil():
        pdev.all_reduce(np.ones(1 << 17))  # so that whatever moves data has been imported
        return sys.version_info < (3, 13) or sys._is_gil_enabled()

    assert make_device(2).collect(has_gil) == [not FREE_THREADED] * 2
