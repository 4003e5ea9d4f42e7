"""Real mpi4py under `mpiexec` says what is right."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import parallel_device as pdev
from parallel_device.compat import mpi4py_program
from parallel_device.simulation import Cluster, Simulator
from parallel_device.stress import explore

SCRIPTS = Path(__file__).parent / "scripts"
MPIEXEC = Path(sys.executable).with_name("mpiexec")


def under_mpiexec(ranks, script, *arguments):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, SCRIPTS / script, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=50).stdout


def saved(folder, ranks):
    """By program and rank. The files go, so that no later run can pass with them."""
    paths = [folder / f"{rank}.json" for rank in range(ranks)]
    results = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return {(name, rank): own[name] for rank, own in enumerate(results) for name in own}


def differences(ours, theirs):
    assert ours.keys() == theirs.keys()
    return [
        (key, mine, right)
        for key in theirs
        for mine, right in zip(ours[key], theirs[key], strict=True)
        if mine != right
    ]


@pytest.mark.parametrize("script", ["programs.py", "random_programs.py"])
@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.slow
def test_programs_give_what_they_give_under_mpiexec(script, ranks, tmp_path):
    under_mpiexec(ranks, script, tmp_path)
    expected, main = saved(tmp_path, ranks), mpi4py_program(SCRIPTS / script, [tmp_path])
    assert len(expected) >= ranks * (40 if script == "programs.py" else 12)
    network = Cluster(latency="5 us", bandwidth="1 GB/s")
    for device in pdev.ParallelDevice(ranks), Simulator(ranks, cluster=network):
        with device:
            main(device)
        assert differences(saved(tmp_path, ranks), expected) == []

    def checked(device):
        main(device)
        assert differences(saved(tmp_path, ranks), expected) == []

    if ranks == 3:
        explore(checked, devices=ranks, runs=4).check()


def test_every_name_is_there_with_its_value_or_its_parameters():
    with pdev.ParallelDevice(1) as device:
        [[line]] = mpi4py_program(SCRIPTS / "names.py", compare_output=True)(device).values()
    ours, theirs = json.loads(line), json.loads(under_mpiexec(1, "names.py"))
    refused = ("COMBINER_", "ERR_", "F_", "MAX_", "WIN_")
    assert [name for name in theirs.keys() - ours.keys() if not name.startswith(refused)] == []
    covered = [name for name in theirs.keys() & ours.keys() if ours[name] != "not covered"]
    assert len(covered) > 450
    assert [
        (name, ours[name], theirs[name]) for name in covered if ours[name] != theirs[name]
    ] == []
