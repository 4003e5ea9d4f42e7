"""The limits of a recording."""

import json

import parallel_device as pdev
from parallel_device.runtime.tracing import events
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
