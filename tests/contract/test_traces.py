"""What a trace records, read back from its Chrome JSON."""

import json
import threading

import numpy as np
import pytest

import parallel_device as pdev


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.json"


def slices(file, rank=0):
    events = json.loads(file.read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and event["tid"] == rank + 1]


def story(file, rank=0):
    """Names and states, without the waits, which depend on who arrives first."""
    return [(e["name"], e["args"]["state"]) for e in slices(file, rank) if e["cat"] != "wait"]


def test_steps_spans_and_calls_nest_on_a_named_track_for_each_device(make_device, file):
    def train():
        with pdev.span("outer"), pdev.span("</script>\ud800"):
            pdev.all_reduce(1, op="max")

    device = make_device(2)
    device.execute(train)
    with device.trace(file):
        device.execute(train)
    device.execute(train)

    tracks = [e for e in json.loads(file.read_text())["traceEvents"] if e["ph"] == "M"]
    assert [(e["tid"], e["args"]["name"]) for e in tracks] == [(1, "CPU:0"), (2, "CPU:1")]
    for rank in range(2):
        events = slices(file, rank)
        assert [e["name"] for e in events[:4]] == [
            "train",
            "outer",
            "</script>\ud800",
            "all_reduce",
        ]
        assert {e["args"]["step"] for e in events} == {1}
        assert "max" in events[3]["args"]["detail"]
        assert events[3]["args"]["line"].endswith(" in train")
        edges = [e["ts"] for e in events] + [round(e["ts"] + e["dur"], 3) for e in events[::-1]]
        assert edges == sorted(edges)


def test_a_wait_for_a_late_sibling_is_recorded(make_device, file):
    def train():
        pdev.sleep(0.01 * pdev.rank())
        pdev.barrier()

    device = make_device(2)
    with device.trace(file):
        device.execute(train)
    assert "wait" in [e["cat"] for e in slices(file, 0) + slices(file, 1)]


def test_a_failure_is_written_with_its_error_and_its_cancelled_sibling(make_device, file):
    def train():
        with pdev.span("divide"):
            1 / pdev.rank()
        pdev.barrier()

    device = make_device(2)
    with pytest.raises(ZeroDivisionError), device.trace(file):
        device.execute(train)
    assert story(file, 0) == [("train", "failed"), ("divide", "failed")]
    assert slices(file)[1]["args"]["detail"] == "ZeroDivisionError: division by zero"
    assert story(file, 1) == [("train", "cancelled"), ("divide", "ok"), ("barrier", "cancelled")]


def test_a_long_label_does_not_push_out_the_error(make_device, file):
    device = make_device(2)
    with pytest.raises(pdev.MismatchError), device.trace(file):
        device.execute(lambda: pdev.all_reduce(np.ones(pdev.rank()), label="x" * 1000))
    assert "\nMismatchError" in slices(file)[1]["args"]["detail"]


@pytest.mark.needs("shared_memory", "real_time")
def test_an_abandoned_device_is_recorded_once_as_running(make_device, file, release):
    entered, threads = threading.Event(), []

    def train():
        if pdev.rank():
            entered.wait()
            raise KeyError
        with pdev.span("stuck"):
            threads.append(threading.current_thread())
            entered.set()
            release.wait()

    device = make_device(2, grace=0.05)
    with device.trace(file):
        with pytest.raises(KeyError):
            device.execute(train)
        release.set()
        threads[0].join()
    assert story(file) == [("train", "running"), ("stuck", "running")]


def test_the_block_waits_for_submitted_steps_and_leaves_their_errors(make_device, file):
    device = make_device(1)
    with device.trace(file):
        device.submit(pdev.sleep, 0.05)
        failing = device.submit(divmod, 1, 0)
    assert [e["name"] for e in slices(file) if e["cat"] == "step"] == ["sleep", "divmod"]
    assert isinstance(failing.exception(), ZeroDivisionError)


@pytest.mark.needs("shared_memory", "real_time")
def test_a_failing_block_does_not_wait_and_shows_what_still_runs(make_device, file, release):
    entered = threading.Event()

    def train():
        with pdev.span("slow"):
            entered.set()
            release.wait()

    device = make_device(1)
    with pytest.raises(KeyError), device.trace(file):
        device.submit(train)
        entered.wait()
        raise KeyError
    release.set()
    assert story(file) == [("train", "running"), ("slow", "running")]


def test_nested_traces_each_get_their_own_steps(make_device, file, tmp_path):
    device = make_device(1)
    with device.trace(file):
        device.execute(int)
        with device.trace(tmp_path / "inner.json"):
            device.execute(float)
        device.execute(bool)
    assert [name for name, _ in story(file)] == ["int", "float", "bool"]
    assert story(tmp_path / "inner.json") == [("float", "ok")]


@pytest.mark.parametrize("path", ["missing/run.json", ".", "", "a\0b", 3, None])
def test_a_bad_path_is_refused_before_the_block_runs(make_device, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pdev.InvalidArgumentError), make_device(1).trace(path):
        pytest.fail("the block ran")


def test_a_trace_that_cannot_be_written_does_not_hide_the_blocks_error(make_device, file):
    with pytest.raises(KeyError) as caught, make_device(1).trace(file):
        file.unlink()
        file.mkdir()
        raise KeyError
    assert "The trace could not be written" in caught.value.__notes__[0]
