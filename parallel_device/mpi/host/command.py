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


def worker_command(count: int, hosts: Sequence[str], launcher: Any) -> list[str]:
    """The launcher's words, with `{n}` and `{hosts}` filled in, and then the worker's."""
    if launcher is None:
        words = ["mpiexec", "-n", "{n}", *(["-host", "{hosts}"] if hosts else [])]
    else:
        words = _words(launcher)
        if hosts and not any("{hosts}" in word for word in words):
            raise InvalidArgumentError(
                f"hosts is given, but launcher={checks.shown(launcher)} has no {{hosts}} to put "
                "them in. Add it, or leave the choice of hosts to the launcher."
            )
    # The `mpich` wheel puts mpiexec beside Python, whether or not that folder is on the PATH.
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    program = shutil.which(words[0], path=folders)
    if program is None:
        raise UnavailableError(
            f"cannot find the MPI launcher {words[0]!r}. Run `pip install mpich`, or load your "
            "site's MPI and name its launcher, as in launcher='srun -n {n}'."
        )
    filled = (w.replace("{n}", str(count)).replace("{hosts}", ",".join(hosts)) for w in words[1:])
    return [program, *filled, sys.executable, "-m", "parallel_device.mpi.worker"]


def _words(launcher: Any) -> list[str]:
    try:
        words = (
            shlex.split(launcher) if isinstance(launcher, str) else list(map(os.fspath, launcher))
        )
    except (TypeError, ValueError):
        words = []
    if not words:
        raise InvalidArgumentError(
            f"launcher must be a command such as 'srun -n {{n}}', not {checks.shown(launcher)}"
        )
    return words
