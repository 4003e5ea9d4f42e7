"""Examples run unchanged on MPI and give the bits of threads."""

import runpy
import sys
from pathlib import Path

import pytest

import parallel_device as pdev
from parallel_device.mpi import MpiDevice
from tests.simulation.test_simulator import bits

EXAMPLES = Path(__file__).parents[2] / "scripts" / "examples"
ALIKE = sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"survive", "train_torch"})
MESH = {"dp": 2, "tp": 2}


@pytest.fixture(scope="module")
def ranks():
    with MpiDevice(MESH, seed=0) as device:
        yield device


@pytest.fixture
def run(monkeypatch, capsys):
    """An example's result and output."""

    def run(name, device):
        monkeypatch.setattr(sys, "argv", [name])
        main = runpy.run_path(EXAMPLES / f"{name}.py")["main"]
        main.__globals__["EPOCHS"] = 2  # for the one that has them
        return bits(main(device)), capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", ALIKE)
@pytest.mark.slow
def test_an_example_gives_the_bits_and_the_output_of_threads(run, ranks, name):
    with pdev.ParallelDevice(MESH, seed=0) as threads:
        assert run(name, ranks) == run(name, threads)


def test_training_that_loses_a_rank_ends_with_the_uninterrupted_weights(run):
    with pdev.ParallelDevice(2) as threads, MpiDevice(2) as ranks:
        expected, calm = run("survive", threads)
        weights, output = run("survive", ranks)
    assert weights == expected
    assert "Restarting" not in calm
    first, lost, resumed, *rest = output.splitlines()
    assert lost.startswith("Restarting: lost the MPI job")
    assert resumed == "Resuming after step 4"
    assert [first, *rest] == calm.splitlines()
