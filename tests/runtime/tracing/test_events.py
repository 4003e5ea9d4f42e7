"""The limits of a recording."""

import json
import time

import pytest

import parallel_device as pdev
from parallel_device.runtime.tracing import events
from parallel_device.simulation import Simulator, Slow
from tests.contract.test_traces import slices


def test_a_recording_keeps_the_latest_events_and_cuts_long_names(tmp_path, monkeypatch):
    def train():
        for number in range(100):
            with pdev.span(str(number).ljust(1000)):
                pass

    monkeypatch.setattr(events, "MAX_EVENTS", 3)
    file = tmp_path / "run.json"
    with pdev.ParallelDevice(1) as device, device.trace(file):
        device.execute(train)
    assert [e["name"] for e in slices(file)] == ["train", "98".ljust(200), "99".ljust(200)]
    assert json.loads(file.read_text())["otherData"] == {"dropped": 98}


def test_events_still_nest_when_a_failure_cuts_measured_time_short(tmp_path):
    def train():
        if pdev.rank():
            pdev.work(1)
            raise KeyError
        sum(range(100_000))  # on this slow device, it lasts until long after the failure
        with pdev.span("late"):
            pdev.barrier()

    file = tmp_path / "run.json"
    with (
        Simulator(2, compute="measured", faults=[Slow(0, 1e5)]) as device,
        pytest.raises(KeyError),
        device.trace(file),
    ):
        device.execute(train)
    step, *_, span, call = (event for event in slices(file) if event["cat"] != "wait")
    edges = [e["ts"] for e in (step, span, call)]
    edges += [round(e["ts"] + e["dur"], 3) for e in (call, span, step)]
    assert edges == sorted(edges)


def test_a_trace_is_as_fine_as_perf_counter_where_monotonic_is_coarse(monkeypatch, tmp_path):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    with pdev.ParallelDevice(1) as device, device.trace(tmp_path / "trace.json"):
        device.execute(int)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-1]["dur"] > 0
