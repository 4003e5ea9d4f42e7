"""What the tests of real MPI jobs share."""

import contextlib
import ctypes
import os
import re
import select
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
SYS_PIDFD_OPEN = 434
LAUNCHER = re.compile(rb"mpiexec|prterun")  # Open MPI's mpiexec becomes the second


def family():
    """On a worker: its process and those above it, up to the launcher."""
    found = [os.getpid()]
    while os.getsid(found[-1]) != found[-1] or not LAUNCHER.search(command_line(found[-1])):
        found.append(int(Path(f"/proc/{found[-1]}/stat").read_text().rsplit(")")[-1].split()[1]))
    return found


def command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


def footprint():
    """On a worker: the job's processes that it knows of, and its shared-memory files."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return family(), [line.split()[5] for line in lines if " /dev/shm/" in line]


def pidfd_open(pid):
    """`os.pidfd_open`, which a Python built for old kernels lacks, as conda's is."""
    descriptor = ctypes.CDLL(None, use_errno=True).syscall(SYS_PIDFD_OPEN, pid, 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def assert_gone(footprints):
    for pids, _ in footprints:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError), open(pidfd_open(pid), "rb") as ended:
                assert select.select([ended], [], [], 10)[0], command_line(pid)
    files = [path for _, paths in footprints for path in paths if os.path.exists(path)]
    assert not files, files


@contextlib.contextmanager
def script(folder, text):
    """A running program in a session of its own, with `folder / "tmp"` for temporary files."""
    (folder / "tmp").mkdir()
    (folder / "program.py").write_text(textwrap.dedent(text))
    with subprocess.Popen(
        [sys.executable, "-u", folder / "program.py"],
        cwd=folder / "tmp",
        env=os.environ | {"TMPDIR": str(folder / "tmp"), "PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
