"""Started sums train as blocking ones do, and hide behind the backward pass."""

import json
import runpy
import sys

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.simulation import Simulator
from tests.scripts.test_example_patterns import EXAMPLES, assert_close, descend, example

OVERLAP = example("overlap")
FORMS = OVERLAP["blocking"], OVERLAP["overlapped"]
make_problem, train = OVERLAP["make_problem"], OVERLAP["train"]


@pytest.mark.parametrize("devices", [1, 3, 7])
def test_both_forms_give_the_same_bits_and_equal_serial_descent(devices):
    layers, x, y = make_problem(rows=5, width=3, layers=4)

    def loss(layers):
        output = x
        for weights in layers:
            output = output + np.tanh(output @ weights)
        return ((output - y) ** 2).sum() / 2 / len(x)

    with pdev.ParallelDevice(devices) as device:
        (blocking, _), (overlapped, losses) = (train(device, f, layers, x, y, 3) for f in FORMS)
    assert np.stack(blocking).tobytes() == np.stack(overlapped).tobytes()
    assert_close(np.stack(overlapped), descend(loss, np.stack(layers), OVERLAP["RATE"], 3))
    assert losses[0] == pytest.approx(loss(layers))
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.parametrize("devices", [2, 4, 16])
def test_overlap_takes_at_most_65_percent_when_sending_equals_computing(devices):
    layers, x, y = make_problem(rows=32, width=8, layers=24)
    cluster, reports = OVERLAP["balanced_cluster"](devices, len(x), layers[0]), []
    for form in FORMS:
        with Simulator(devices, cluster=cluster) as device:
            train(device, form, layers, x, y)
            reports.append(device.report())
    slow, fast = reports
    assert fast.elapsed <= 0.65 * slow.elapsed
    for before, after in zip(slow.devices, fast.devices, strict=True):
        assert before.compute == pytest.approx(slow.elapsed / 2) == before.transfer
        assert after.compute == pytest.approx(before.compute)
        assert after.bytes_sent == before.bytes_sent
        # All of the backward pass hides sums, but for the layer that comes before the first.
        assert before.overlapped == 0
        assert after.overlapped == pytest.approx(after.compute * 3 / 4 * 23 / 24)


def test_the_script_prints_both_times_and_its_trace_shows_why(tmp_path, monkeypatch, capsys):
    file = tmp_path / "overlap.json"
    monkeypatch.setattr(sys, "argv", ["overlap.py", "--trace", str(file)])
    runpy.run_path(str(EXAMPLES / "overlap.py"), run_name="__main__")
    first, last, same, _, blocking, overlapped, _ = capsys.readouterr().out.splitlines()
    assert float(last.split()[-1]) < float(first.split()[-1]) / 2
    assert same.endswith("the same bits")
    assert float(overlapped.split()[1]) <= 0.65 * float(blocking.split()[1])

    def overlap(a, b):
        return min(a["ts"] + a["dur"], b["ts"] + b["dur"]) - max(a["ts"], b["ts"]) > 1

    events = json.loads(file.read_text())["traceEvents"]
    own = [event for event in events if event["ph"] == "X" and event["tid"] % 4 == 1]
    for step, kind, hiding in (0, "call", []), (1, "operation", range(22, -1, -1)):
        found = [event for event in own if event["args"]["step"] == step]
        sums = [event for event in found if event["name"] == "all_reduce"]
        assert [event["cat"] for event in sums] == [kind] * 24
        spans = [e for e in found if e["cat"] == "span" and any(overlap(e, s) for s in sums)]
        assert [span["name"] for span in spans] == [f"backward {i}" for i in hiding]
