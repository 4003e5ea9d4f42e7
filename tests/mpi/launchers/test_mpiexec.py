"""The mpiexec of each MPI, well and badly used. `scripts/test-openmpi` runs these."""

import json
import os
import shlex

import pytest

from tests.mpi.launchers.programs import (
    MPICH,
    OPEN_MPI,
    advised_command,
    advised_launcher,
    cause,
    run,
)


@pytest.fixture
def two_slots(tmp_path, monkeypatch):
    """Open MPI sees a small machine, whatever this one is."""
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    monkeypatch.setenv("PRTE_MCA_prte_default_hostfile", str(tmp_path / "hosts"))


def cores_of_workers(mpi):
    code = (
        "import os; from parallel_device.mpi import MpiDevice\n"
        "print(MpiDevice(2).collect(lambda: sorted(os.sched_getaffinity(0))))"
    )
    return json.loads(run(mpi.python, "-c", code))


@pytest.mark.parametrize("hosts", [None, ["localhost"]])
def test_the_default_launcher_starts_more_ranks_than_there_are_slots(mpi, hosts, two_slots):
    assert mpi.start(3, hosts=hosts) == "ranks: 3\n"


def test_the_default_launcher_pins_no_device(mpi):
    assert cores_of_workers(mpi) == [sorted(os.sched_getaffinity(0))] * 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core is all of them")
def test_the_users_setting_comes_before_ours(monkeypatch):
    monkeypatch.setenv("PRTE_MCA_hwloc_default_binding_policy", "hwthread:overload-allowed")
    assert list(map(len, cores_of_workers(OPEN_MPI))) == [1, 1]


@pytest.mark.skipif(os.getuid() != 0, reason="Open MPI refuses only root")
def test_open_mpis_refusal_of_root_stands_and_is_shown(monkeypatch):
    monkeypatch.delenv("OMPI_ALLOW_RUN_AS_ROOT")
    monkeypatch.delenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM")
    assert "an attempt to run as root" in OPEN_MPI.start(2)


def test_too_few_slots_are_reported_with_a_launcher_that_shares_them(two_slots):
    output = OPEN_MPI.start(3, launcher="mpiexec -n {n}")
    assert "fewer than 3 slots" in cause(output)
    assert "There are not enough slots" in output
    assert OPEN_MPI.start(3, launcher=advised_launcher(output)) == "ranks: 3\n"


def test_the_launcher_of_another_mpi_is_named(mpi):
    other = OPEN_MPI if mpi is MPICH else MPICH
    output = mpi.start(2, launcher=[other.mpiexec, "-host", "localhost:2", "-n", "{n}"])
    expected = f"belongs to {other.name}, but mpi4py loads {mpi.name}. Leave out launcher"
    assert expected in cause(output)


@pytest.mark.parametrize("program", ["env", "true"])
def test_a_program_that_is_no_launcher_is_named(program):
    output = MPICH.start(2, launcher=program)
    assert f"'{program}' may not be an MPI launcher" in cause(output)
    assert "Leave out launcher" in cause(output)


def test_a_fixed_count_is_reported_with_a_launcher_that_takes_ours():
    output = MPICH.start(2, launcher="mpiexec -n 1 -genv NOTE 'a b'")
    assert shlex.split(advised_launcher(output))[1:] == ["-n", "{n}", "-genv", "NOTE", "a b"]
    assert MPICH.start(2, launcher=advised_launcher(output)) == "ranks: 2\n"


def test_a_missing_mpi_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "libmpi.so"))
    assert "finds no MPI library" in cause(MPICH.start(2))


def test_a_program_that_mpiexec_started_is_warned_with_the_right_command(mpi):
    output = mpi.start(1, under=[mpi.mpiexec, "-host", "localhost:2", "-n", "2"])
    assert output.count("UserWarning: mpiexec has started 2 copies") == 2
    assert run(*advised_command(output)) == "ranks: 1\n"
