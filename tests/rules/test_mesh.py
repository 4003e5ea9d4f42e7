import pytest

from device_thread.errors import InvalidArgumentError
from parallel_device.rules.mesh import Group, Mesh

MESH = Mesh({"dp": 2, "pp": 2, "tp": 3})


@pytest.mark.parametrize(
    ("over", "ranks"),
    [
        (None, tuple(range(12))),
        ("tp", (6, 7, 8)),
        ("dp", (1, 7)),
        (("dp", "pp"), (1, 4, 7, 10)),
        (("pp", "dp"), (1, 7, 4, 10)),
        ([9, 7], (9, 7)),
    ],
)
def test_a_group_runs_along_its_axes_with_the_last_one_fastest(over, ranks):
    assert MESH.group(7, over).ranks == ranks


@pytest.mark.parametrize("over", [None, "pp", ("tp", "dp"), range(11, -1, -1)])
def test_a_partition_gives_every_device_its_own_group(over):
    expected = [MESH.group(rank, over).ranks for rank in range(12)]
    assert [group.ranks for group in MESH.partition(over)] == expected


def test_a_group_is_the_same_however_it_is_spelled_but_order_counts():
    named, listed, backwards = (MESH.group(1, over) for over in ("dp", [1, 7], [7, 1]))
    assert named.key == listed.key != backwards.key
    assert named.fingerprint == listed.fingerprint != backwards.fingerprint


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ("ep", "does not fit the mesh"),
        (("dp", "dp"), "at most once"),
        ([], "must be a mesh axis"),
        ([0, 0], "distinct ranks"),
        ([0, 12], "from 0 to 11"),
        ([1, 2], "leaves out the calling device"),
    ],
)
def test_a_bad_group_is_refused(over, message):
    with pytest.raises(InvalidArgumentError, match=message):
        MESH.group(0, over)


def test_a_partition_must_list_every_device():
    with pytest.raises(InvalidArgumentError, match="names 2 of 12 devices"):
        MESH.partition([0, 1])


def test_an_axis_of_one_device_still_counts_as_left_out():
    mesh = Mesh({"dp": 4, "tp": 1})
    assert mesh.is_covered_by(("tp", "dp")) and not mesh.is_covered_by("dp")


def test_a_position_counts_within_the_group():
    assert Group([4, 9]).position(1, "root") == 1
    with pytest.raises(InvalidArgumentError, match="root=4 is not in a group of 2"):
        Group([4, 9]).position(4, "root")
