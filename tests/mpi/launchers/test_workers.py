"""What device code finds around it: under srun in `scripts/test-slurm`, or else under mpiexec."""

import json
from pathlib import Path

import pytest

from tests.mpi.launchers.programs import IN_SLURM, run

USERS = {"OMPI_MCA_mpi_param_check": "1", "HYDRA_ENV": "all", "SLURM_NOTE": "a", "NOTE": "b"}


@pytest.fixture(scope="module")
def seen(mpi):
    """One job answers all the tests, since Open MPI takes seconds to start."""
    under = ["salloc", "--quiet", "-n", "2"] if IN_SLURM else []
    variables = [f"{name}={value}" for name, value in USERS.items()]
    program = Path(__file__).with_name("look_around.py")
    output = run(*under, "env", *variables, mpi.python, program, *[mpi.srun] * IN_SLURM)
    assert output.startswith("{"), output
    return json.loads(output)


def test_no_rank_can_read_the_secret_from_its_input(seen):
    assert seen["input"] == [["", "", ""]] * 2


def test_a_child_process_may_use_mpi(seen):
    assert seen["size of a child's world"] == ["1\n"] * 2


def test_a_child_process_has_the_variables_of_the_hosts_child(seen):
    # Launchers add these for any program, and no MPI takes them for a sign of a job.
    harmless = {"GFORTRAN_UNBUFFERED_PRECONNECTED", "LD_LIBRARY_PATH", "PATH", "TMPDIR"}
    limits = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "BLIS")}
    expected = seen["host's variables"] | limits  # which `blas_threads` sets
    for variables in seen["variables"]:
        differences = variables.items() ^ expected.items()
        assert {name for name, _ in differences} - harmless == set()
        assert variables.items() >= USERS.items()


def test_device_code_may_open_a_device(seen):
    assert seen["inner sums"] == [[2, 2], None]
