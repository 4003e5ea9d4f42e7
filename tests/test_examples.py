import runpy
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev

EXAMPLES = Path(__file__).parents[1] / "scripts" / "examples"


@pytest.fixture(scope="module")
def digits():
    return runpy.run_path(EXAMPLES / "train_digits.py")


def test_digits_reach_95_percent_with_the_same_weights_on_1_3_and_4_devices(digits, capsys):
    assert digits["BATCH"] % 3 and digits["BATCH"] % 4
    trained = []
    for count in 1, 3, 4:
        with pdev.ParallelDevice(count) as device:
            trained.append(digits["main"](device))
        assert float(capsys.readouterr().out.split()[-1].rstrip("%")) >= 95
    alone, *others = trained
    for weights in others:
        for name in "w1", "b1", "w2", "b2":
            assert weights[name].dtype == np.float64
            np.testing.assert_allclose(weights[name], alone[name], rtol=0, atol=1e-12)
