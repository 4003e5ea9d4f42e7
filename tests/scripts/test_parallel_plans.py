import runpy
import sys
from pathlib import Path

import pytest

from parallel_device.simulation import Cluster, Simulator

EXAMPLES = Path(__file__).parents[2] / "scripts" / "examples"
PARAMETERS, TOKENS = 12 * 80 * 8192**2, 2**22
COMPUTE = 6 * PARAMETERS * TOKENS / 512 / 400e12
TOKEN_BYTES = 2 * 8192


def within_node(size):
    return 2e-6 + size / 300e9


def between_nodes(size, sharers):
    return 10e-6 + sharers * size / 50e9


def data_parallel():
    # One ring of all devices crosses each node's link once.
    return COMPUTE + 2 * 511 * between_nodes(2 * PARAMETERS / 512, sharers=1)


def tensor_parallel():
    layers = 2 * 7 * within_node(2 * 80 * TOKENS / 64 * TOKEN_BYTES / 8)
    gradients = 2 * 63 * between_nodes(2 * PARAMETERS / 8 / 64, sharers=8)
    return COMPUTE + 2 * layers + gradients


def pipeline_parallel():
    # Two microbatches take nine ticks through eight stages, each way.
    handover = between_nodes(TOKENS / 64 / 2 * TOKEN_BYTES, sharers=8)
    gradients = 2 * 63 * between_nodes(2 * PARAMETERS / 8 / 64, sharers=1)
    return COMPUTE * 9 / 2 + 2 * 8 * handover + gradients


@pytest.mark.parametrize(
    ("mesh", "arithmetic"),
    [
        ({"dp": 512}, data_parallel),
        ({"dp": 64, "tp": 8}, tensor_parallel),
        ({"pp": 8, "dp": 64}, pipeline_parallel),
    ],
)
@pytest.mark.slow
def test_a_plan_takes_the_time_that_arithmetic_gives(mesh, arithmetic, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["parallel_plans.py", "--microbatches", "2"])
    with Simulator(mesh, cluster=Cluster.load(EXAMPLES / "cluster.toml")) as device:
        runpy.run_path(EXAMPLES / "parallel_plans.py")["main"](device)
        assert device.now == pytest.approx(arithmetic(), rel=1e-9)
