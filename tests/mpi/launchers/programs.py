"""Running programs on either MPI, and following the advice that they print."""

import ast
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

IN_SLURM = "TEST_SLURM" in os.environ
COUNT_RANKS = """
import sys
import parallel_device as pdev
from parallel_device.mpi import MpiDevice
try:
    with MpiDevice({count}, **{options}) as device:
        print("ranks:", device.collect(pdev.all_reduce, 1)[0])
except pdev.UnavailableError as error:
    sys.stdout.write(f"error: {{error}}\\n")
"""


@dataclass(frozen=True)
class Mpi:
    name: str
    python: Path
    srun_flag: str

    @property
    def mpiexec(self):
        return str(self.python.with_name("mpiexec"))

    @property
    def srun(self):
        return f"srun {self.srun_flag} -n {{n}}"

    def start(self, count, *, under=(), **options):
        """Open a device in a new program, and return all that it prints."""
        if "launcher" in options:
            options["address"] = "127.0.0.1"
        code = COUNT_RANKS.format(count=count, options=options)
        return run(*under, self.python, "-c", f"exec({code!r})")


MPICH = Mpi("MPICH", Path(os.environ.get("TEST_MPICH_PYTHON", "")), "--mpi=pmi2")
OPEN_MPI = Mpi("Open MPI", Path(os.environ.get("TEST_OPENMPI_PYTHON", "")), "--mpi=pmix")


def run(*words):
    return subprocess.run(
        words, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=50
    ).stdout


def cause(output):
    """The first line of the error."""
    found = re.search("error: could not start .*", output)
    assert found, output
    return found[0]


def advised_launcher(output):
    return ast.literal_eval(re.search(r"""launcher=((['"]).*\2)""", cause(output))[1])


def advised_command(output):
    return shlex.split(re.search("Run it once.*\n(.*)", output)[1])
