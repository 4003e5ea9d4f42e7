"""A real Slurm, well and badly used. `scripts/test-slurm` starts one of 16 CPUs."""

import os
import re
import subprocess

import pytest

from tests.mpi.launchers.programs import (
    IN_SLURM,
    MPICH,
    OPEN_MPI,
    advised_command,
    advised_launcher,
    cause,
    run,
)
from tests.mpi.ranks import ROOT

SALLOC = "salloc", "--quiet", "-n", "2"
TRAIN = """
import parallel_device as pdev

def main(device):
    print(device.collect(lambda: int(pdev.all_reduce(pdev.rank()))))
"""

pytestmark = pytest.mark.skipif(not IN_SLURM, reason="scripts/test-slurm runs these")


@pytest.fixture
def sbatch(mpi, tmp_path, monkeypatch):
    def submit(script):
        (tmp_path / "job.sh").write_text(script)
        os.mkfifo("output")  # which ends with the job, seconds before `sbatch --wait` would
        subprocess.run(["sbatch", "--output=output", "job.sh"], check=True)
        return (tmp_path / "output").read_text()

    (tmp_path / "train.py").write_text(TRAIN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(mpi.python.parent), prepend=os.pathsep)
    return submit


def test_the_script_in_the_docs_runs(mpi, sbatch):
    page = (ROOT / "docs/mpi.md").read_text()
    [script] = re.findall(r"```sh\n(#!/bin/sh\n#SBATCH.*?)```", page, re.DOTALL)
    # The page tells users of Open MPI to change this flag.
    assert sbatch(script.replace(MPICH.srun_flag, mpi.srun_flag)) == f"{[28] * 8}\n"


def test_a_batch_script_needs_no_launcher_and_gets_no_warning(sbatch):
    script = "#!/bin/sh\n#SBATCH -n 2\nparallel-device run train.py --devices 2 --backend mpi\n"
    assert sbatch(script) == "[1, 1]\n"


def test_srun_without_its_flag_is_reported_with_the_one_for_this_mpi(mpi):
    output = mpi.start(2, launcher="srun -n {n}", under=SALLOC)
    assert "separate jobs of one rank" in cause(output)
    assert advised_launcher(output) == mpi.srun
    assert mpi.start(2, launcher=advised_launcher(output), under=SALLOC) == "ranks: 2\n"


def test_the_flag_of_the_other_mpi_is_replaced(mpi):
    other = OPEN_MPI if mpi is MPICH else MPICH
    assert advised_launcher(mpi.start(2, launcher=other.srun, under=SALLOC)) == mpi.srun


def test_too_few_tasks_are_reported_with_a_launcher_that_shares_cpus():
    output = MPICH.start(3, launcher=MPICH.srun, under=SALLOC)
    assert "cannot give this job 3 tasks" in cause(output)
    assert MPICH.start(3, launcher=advised_launcher(output), under=SALLOC) == "ranks: 3\n"


def test_a_job_that_waits_in_the_queue_is_reported():
    output = MPICH.start(2, launcher="srun --hold -n {n}", start_timeout=2)
    assert "still in Slurm's queue" in cause(output)


def test_a_launcher_that_passes_on_no_input_is_reported():
    output = MPICH.start(2, launcher=f"{MPICH.srun} --input=none")
    assert "did not pass its standard input" in cause(output)


def test_a_program_that_srun_started_is_told_so_when_its_own_srun_must_wait():
    output = MPICH.start(2, launcher=MPICH.srun, start_timeout=3, under=["srun", "-n", "2"])
    assert output.count("UserWarning: srun has started 2 copies") == 2
    assert "srun has started 2 copies" in cause(output)
    assert "password" not in output
    assert run(*SALLOC, *advised_command(output)) == "ranks: 2\n"


def test_a_step_that_holds_the_cpus_is_reported_with_a_launcher_that_shares_them():
    under = "srun", "-n", "1"
    output = MPICH.start(1, launcher=MPICH.srun, start_timeout=2, under=under)
    assert "another step holds" in cause(output)
    assert MPICH.start(1, launcher=advised_launcher(output), under=under) == "ranks: 1\n"
