import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev

EXAMPLES = Path(__file__).parents[2] / "scripts" / "examples"


@pytest.fixture(scope="module")
def digits():
    return runpy.run_path(EXAMPLES / "train_digits.py")


@pytest.fixture
def train(digits, monkeypatch):
    def train(count, *arguments):
        monkeypatch.setattr(sys, "argv", ["train_digits.py", *map(str, arguments)])
        with pdev.ParallelDevice(count) as device:
            return digits["main"](device)

    return train


def assert_same_weights(actual, expected):
    for name in "w1", "b1", "w2", "b2":
        assert actual[name].dtype == np.float64
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=1e-12)


def test_digits_reach_95_percent_with_the_same_weights_on_1_3_and_4_devices(digits, train, capsys):
    assert digits["BATCH"] % 3 and digits["BATCH"] % 4
    trained = []
    for count in 1, 3, 4:
        trained.append(train(count))
        assert float(capsys.readouterr().out.split()[-1].rstrip("%")) >= 95
    alone, *others = trained
    for weights in others:
        assert_same_weights(weights, alone)


# The example as it is, but waiting for a line of input after each line of output.
PACED = """
import runpy, sys
import parallel_device as pdev

def paced(*args, **kwargs):
    print(*args, flush=True)
    input()

example = runpy.run_path(sys.argv.pop(1), {"print": paced})
example["main"](pdev.ParallelDevice(4))
"""


@pytest.mark.slow
def test_digits_killed_on_4_devices_resume_on_3_to_the_weights_of_1(train, tmp_path, capsys):
    arguments = "--checkpoint", tmp_path / "digits"
    command = [sys.executable, "-c", PACED, EXAMPLES / "train_digits.py", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            child.stdin.write(b"\n" * 4)  # enough to reach the end of epoch 4
            child.stdin.flush()
            assert any(line.startswith(b"epoch  3/") for line in child.stdout)
        finally:
            child.kill()
    resumed = train(3, *arguments)
    _, resuming, first, *_ = capsys.readouterr().out.splitlines()
    assert (resuming[-7:], first[:8]) in [("epoch 3", "epoch  4"), ("epoch 4", "epoch  5")]
    assert_same_weights(resumed, train(1))
    # A finished run has nothing left to do.
    assert_same_weights(train(2, *arguments), resumed)
    assert capsys.readouterr().out.endswith("Resuming after epoch 20\n")


def test_digits_start_afresh_in_an_empty_folder_but_not_over_a_damaged_checkpoint(train, tmp_path):
    train(1, "--checkpoint", tmp_path)
    next(tmp_path.rglob("*.npz")).unlink()
    with pytest.raises(pdev.DataLossError):
        train(1, "--checkpoint", tmp_path)
