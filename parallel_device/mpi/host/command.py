"""The command that starts the workers. It is a list of arguments, and never shell text."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from device_thread import checks
from device_thread.errors import InvalidArgumentError, UnavailableError

_HOST = re.compile(r"\w[\w-]{0,62}(\.[\w-]{1,63})*\.?(:\d{1,5})?", re.ASCII)

# Variables for the default launcher. Each MPI ignores the other's, so nobody has to find out which
# this is. A group is set as a whole, and not at all if the user has chosen otherwise for any of it.
# `None` marks another name for the same choice.
#
# Open MPI would refuse more ranks than it has slots, and pin rank 0 of every job to the first core.
# These are one group because to allow the first also overrides a user's binding.
_SHARE_CORES: dict[str, str | None] = {
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",  # version 5
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",  # version 4
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_mapping_policy": None,
}
# In a Slurm allocation both MPIs would spread the ranks over its nodes, where a private socket is
# of no use. MPICH would also start a step, which waits for as long as another step has the CPUs.
_STAY_HERE: list[dict[str, str | None]] = [
    {"HYDRA_RMK": "user", "HYDRA_LAUNCHER": "fork", "HYDRA_BOOTSTRAP": None},
    {"PRTE_MCA_ras": "^slurm", "OMPI_MCA_ras": "^slurm"},
]


def checked_hosts(hosts: Any) -> tuple[str, ...]:
    """Host names, each perhaps with `:slots`."""
    if hosts is None:
        return ()
    if not isinstance(hosts, list | tuple) or not hosts:
        raise InvalidArgumentError(
            f"hosts must be a list of names such as ['node1', 'node2'], not {checks.shown(hosts)}"
        )
    for host in hosts:
        if not isinstance(host, str) or not _HOST.fullmatch(host):
            raise InvalidArgumentError(
                f"hosts has {checks.shown(host)}, which is not a host name or an IPv4 address"
            )
    return tuple(hosts)


def default_words(with_hosts: bool) -> list[str]:
    """The launcher for those who name none."""
    return ["mpiexec", "-n", "{n}", *(["-host", "{hosts}"] if with_hosts else [])]


def default_variables(here_only: bool) -> dict[str, str]:
    """What the default launcher needs in its environment, but for what the user has set."""
    variables: dict[str, str] = {}
    for group in [_SHARE_CORES, *(_STAY_HERE if here_only else [])]:
        if all(os.environ.get(name, value) == value for name, value in group.items()):
            variables |= {name: value for name, value in group.items() if value is not None}
    return variables


def launcher_words(launcher: Any, hosts: Sequence[str]) -> list[str]:
    """The launcher's words, with `{n}` and `{hosts}` still in them."""
    words = default_words(bool(hosts)) if launcher is None else _words(launcher)
    if hosts and not any("{hosts}" in word for word in words):
        raise InvalidArgumentError(
            f"hosts is given, but launcher={checks.shown(launcher)} has no {{hosts}} to put "
            "them in. Add it, or leave the choice of hosts to the launcher."
        )
    return words


def worker_command(words: Sequence[str], count: int, hosts: Sequence[str]) -> list[str]:
    """The launcher's words, with `{n}` and `{hosts}` filled in, and then the worker's."""
    program = find(words[0])
    if program is None:
        default = find("mpiexec")
        raise UnavailableError(
            f"cannot find the MPI launcher {words[0]!r}. "
            + (
                f"Check its name and the PATH. Leave out launcher to use {default}."
                if default
                else "Run `pip install mpich`, or load your site's MPI."
            )
        )
    filled = (w.replace("{n}", str(count)).replace("{hosts}", ",".join(hosts)) for w in words[1:])
    return [program, *filled, sys.executable, "-m", "parallel_device.mpi.worker"]


def find(program: str) -> str | None:
    """Its path. An MPI's wheel puts mpiexec beside Python, which need not be on the PATH."""
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    return shutil.which(program, path=folders)


def _words(launcher: Any) -> list[str]:
    try:
        words = (
            shlex.split(launcher) if isinstance(launcher, str) else list(map(os.fspath, launcher))
        )
    except (TypeError, ValueError):
        words = []
    if not words:
        raise InvalidArgumentError(
            f"launcher must be a command such as 'mpirun -n {{n}}', not {checks.shown(launcher)}"
        )
    return words
