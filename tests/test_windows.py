"""What can be told of Windows from here: a Python without the calls and modules that it lacks."""

import subprocess
import sys

PROGRAM = """
import multiprocessing.connection, os, select, signal, sys
import loguru, numpy.random, optree, threadpoolctl  # these know where they really are

for module, names in (
    (os, "fork register_at_fork sched_getaffinity killpg O_NOFOLLOW O_NONBLOCK"),
    (select, "poll"),
    (signal, "SIGALRM SIGKILL SIGPIPE pthread_kill setitimer"),
):
    for name in names.split():
        delattr(module, name)
sys.modules["fcntl"] = sys.modules["resource"] = None
sys.platform = "win32"
threadpoolctl.ThreadpoolController._load_libraries = lambda self: None

from parallel_device.cli import main
import parallel_device.autodiff

assert main(["run", "builtins:id", "--timeout", "50", "--trace", os.devnull]) == 0
assert main(["simulate", "builtins:id", "--devices", "2"]) == 0
assert main(["run", "builtins:id", "--backend", "mpi"]) == 2
"""


def test_mpi_is_refused_and_the_rest_runs():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "does not work on Windows" in done.stderr
