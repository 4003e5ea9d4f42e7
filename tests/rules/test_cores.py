import pytest

import parallel_device as pdev
from parallel_device.rules import cores
from parallel_device.runtime.matching.transport import Transport


@pytest.fixture
def quota(tmp_path):
    """The quota of a process with these groups, mounts of (root, folder, type) and files."""

    def quota(groups, mounts, files):
        lines = [f"22 1 8:1 / {tmp_path} rw - ext4 /dev/sda1 rw"]
        for root, folder, kind in mounts:
            place = str(tmp_path / folder).replace(" ", r"\040")
            lines.append(f"37 36 0:33 {root} {place} rw shared:9 - {kind} cgroup rw")
        for name, text in {**files, "cgroup": groups, "mountinfo": "\n".join(lines)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return cores.cpu_quota(tmp_path)

    return quota


@pytest.mark.parametrize(
    ("limit", "count"),
    [
        ("400000 100000", 4),
        ("150000 100000", 2),
        ("1000 100000", 1),
        ("max 100000", None),
        ("100000 0", None),
        ("100000", None),
        ("", None),
    ],
)
def test_a_quota_is_rounded_up_to_whole_cores(quota, limit, count):
    assert quota("0::/", [("/", "two", "cgroup2")], {"two/cpu.max": limit}) == count


def test_the_tightest_of_nested_groups_holds(quota):
    files = {
        "my groups/cpu.max": "800000 100000",
        "my groups/pod/cpu.max": "300000 100000",
        "my groups/pod/job/cpu.max": "max 100000",
        "my groups/pod/job/child/cpu.max": "100000 100000",
        "my groups/other/cpu.max": "100000 100000",
    }
    assert quota("0::/pod/job", [("/", "my groups", "cgroup2")], files) == 3


@pytest.mark.parametrize(("limit", "count"), [("250000", 5), ("-1", None)])
@pytest.mark.parametrize(("root", "folder"), [("/", "one/docker/a"), ("/docker/a", "one")])
def test_version_one_whether_or_not_the_whole_tree_is_mounted(quota, root, folder, limit, count):
    groups = "5:cpuset:/\n4:cpu,cpuacct:/docker/a\n1:cpuacct:/elsewhere\n0::/"
    files = {f"{folder}/cpu.cfs_quota_us": limit, f"{folder}/cpu.cfs_period_us": "50000"}
    assert quota(groups, [("/", "two", "cgroup2"), (root, "one", "cgroup")], files) == count


def test_what_cannot_be_read_is_no_limit(quota, tmp_path):
    assert cores.cpu_quota(tmp_path / "missing") is None
    assert quota("nonsense", [], {}) is None
    files = {"two/job/cpu.max/is a folder": "", "two/cpu.max": "200000 100000"}
    assert quota("0::/job", [("/", "two", "cgroup2")], files) == 2


def test_a_quota_only_ever_lowers_the_count(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "default")
    for limit, count in (1, 1), (10**6, len(cores.allowed_cores())):
        monkeypatch.setattr(cores, "cpu_quota", lambda limit=limit: limit)
        assert cores.available_cores() == count


def test_python_cpu_count_sets_the_devices_and_the_threads_of_a_collective(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "many")
    with pytest.raises(pdev.InvalidArgumentError, match=r"PYTHON_CPU_COUNT .* not 'many'"):
        pdev.ParallelDevice()
    monkeypatch.setenv("PYTHON_CPU_COUNT", "5")
    with pdev.ParallelDevice() as device:
        assert len(device) == Transport().workers == 5
