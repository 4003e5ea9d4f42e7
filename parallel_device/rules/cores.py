"""How many cores this process may use."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from device_thread import checks
from device_thread.errors import InvalidArgumentError

_PROCESS = Path("/proc/self")


def available_cores() -> int:
    """The count that Python was told, or else what the affinity and a CPU quota both allow."""
    return _told() or min(len(allowed_cores()), cpu_quota() or sys.maxsize)


def allowed_cores() -> Collection[int]:
    """The numbers of the cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return set(os.sched_getaffinity(0))
    return range(os.cpu_count() or 1)


def cpu_quota(process: Path = _PROCESS) -> int | None:
    """The tightest limit of a process's control groups, in cores and rounded up, if it has one."""
    quotas = []
    with contextlib.suppress(OSError, ValueError):  # this system has no control groups
        quotas = [quota for folder in _control_groups(process) if (quota := _quota(folder))]
    return min(quotas, default=None)


def _told() -> int | None:
    """`-X cpu_count` or `PYTHON_CPU_COUNT`, which Python itself reads only from 3.13."""
    text = str(sys._xoptions.get("cpu_count") or os.environ.get("PYTHON_CPU_COUNT") or "default")
    if text == "default":
        return None
    if not re.fullmatch(r"\s*0*[1-9][0-9]{0,8}", text):
        raise InvalidArgumentError(
            f"PYTHON_CPU_COUNT and -X cpu_count must be a count from 1, not {checks.shown(text)}. "
            "Give a count such as 4, or 'default'."
        )
    return int(text)


def _control_groups(process: Path) -> Iterator[Path]:
    """The folders of the process's own groups and of those above, whose limits hold for it too."""
    groups = {}  # by the type of file system
    for line in _lines(process / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _lines(process / "mountinfo"):
        mount, _, system = line.partition(" - ")
        if (own := groups.get(system.partition(" ")[0])) is not None:
            # A container is often shown only a part of the tree, which begins at `root`.
            root, folder = map(_unescaped, mount.split(" ")[3:5])
            below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(folder, each) for each in (below, *below.parents))


def _quota(group: Path) -> int | None:
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:  # version 2, and 1
        # No limit is "max" in the one, and -1 in the other.
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(w) for name in names for w in (group / name).read_bytes().split())
            if quota > 0 and period > 0:
                return math.ceil(quota / period)
    return None


def _lines(file: Path) -> list[str]:
    return list(map(os.fsdecode, file.read_bytes().splitlines()))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
