import os

import pytest

from tests.mpi.launchers.programs import MPICH, OPEN_MPI


@pytest.fixture(scope="module", params=[MPICH, OPEN_MPI], ids=["mpich", "openmpi"])
def mpi(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def both_mpis():
    if "TEST_OPENMPI_PYTHON" not in os.environ:
        pytest.skip("scripts/test-openmpi and scripts/test-slurm run these")
