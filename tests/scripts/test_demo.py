import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runpy.run_path(SCRIPTS / "demo.py")["main"].__globals__


def test_the_demo_learns_the_digits(demo):
    training, held_out = demo["load"]()
    with pdev.ParallelDevice(2) as device:
        assert demo["accuracy"](demo["train"](device, training), *held_out) > 0.96


def test_any_number_of_devices_does_the_work_of_one(demo):
    demo["EPOCHS"] = 2
    training, _ = demo["load"]()
    with pdev.ParallelDevice(1) as one, pdev.ParallelDevice(7) as seven:
        alone, together = demo["train"](one, training), demo["train"](seven, training)
    for actual, expected, first in zip(together, alone, demo["first_weights"](), strict=True):
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected - first)


@pytest.mark.parametrize(
    ("count", "timed", "verdict"),
    [(1, ["1 device"], "--devices 2"), (2, ["1 device", "2 devices"], "times as fast as one")],
)
def test_it_prints_its_times_and_where_the_page_is(demo, count, timed, verdict, tmp_path, capsys):
    demo["EPOCHS"] = 1
    with pdev.ParallelDevice(count) as device:
        demo["main"](device)
    output = capsys.readouterr().out
    assert re.findall(r"(\d devices?) +[\d.]+ s +held-out accuracy [\d.]+%", output) == timed
    assert verdict in output
    page = tmp_path / "demo.html"
    assert output.endswith(f"{page.resolve().as_uri()}\n")
    assert "gradients" in page.read_text(encoding="utf-8")
