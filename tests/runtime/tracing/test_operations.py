"""What a trace records of started operations, on threads and in the simulator."""

import itertools
import json
import threading

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.simulation import Cluster, Simulator
from tests.contract.test_traces import story

CLUSTER = Cluster(latency=0.5, bandwidth=8, algorithm="ring")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.json"


@pytest.fixture(params=["threads", "simulator"])
def device(request):
    on_threads = request.param == "threads"
    with pdev.ParallelDevice(2) if on_threads else Simulator(2, cluster=CLUSTER) as device:
        yield device


def operations(file, rank=0):
    events = json.loads(file.read_text())["traceEvents"]
    name = f"CPU:{rank} operations"
    tracks = {e["tid"] for e in events if e["ph"] == "M" and e["args"].get("name") == name}
    return [event for event in events if event["ph"] == "X" and event["tid"] in tracks]


def states(file, rank=0):
    return [(event["name"], event["args"]["state"]) for event in operations(file, rank)]


def end(event):
    return round(event["ts"] + event["dur"], 3)


def test_an_operation_outlasts_the_span_that_started_it_on_a_track_of_its_own(device, file):
    def train():
        with pdev.span("backward"):
            summing = pdev.start(pdev.all_reduce, np.ones(2), op="max")
        summing.wait()

    with device.trace(file):
        device.execute(train)
    for rank in range(2):
        names = ["train", "backward", "start all_reduce", "wait for all_reduce"]
        assert story(file, rank) == [(name, "ok") for name in names]
        [operation] = operations(file, rank)
        assert (operation["name"], operation["cat"]) == ("all_reduce", "operation")
        assert operation["args"]["detail"] == "all_reduce(op='max')"
        assert operation["args"]["line"].endswith(" in train")


def test_open_operations_get_a_track_each_below_their_device_and_use_it_again(device, file):
    def train():
        for _ in range(2):
            for receive in [pdev.start(pdev.recv) for _ in range(3)]:
                pdev.work(1)
                receive.cancel()

    with device.trace(file):
        device.execute(train)
    events = json.loads(file.read_text())["traceEvents"]
    places = {e["tid"]: e["args"]["sort_index"] for e in events if "sort_index" in e["args"]}
    assert (places[1], places[2]) == (0, 4)
    for rank in range(2):
        found = operations(file, rank)
        assert [places[e["tid"]] - 4 * rank for e in found] == [1, 2, 3, 1, 2, 3]
        assert all(end(a) <= b["ts"] for a, b in zip(found[:3], found[3:], strict=True))


@pytest.mark.parametrize(("seconds", "step_ends"), [(1, 3), (10, 10)])
def test_a_simulated_operation_ends_with_its_transfer(file, seconds, step_ends):
    def train():
        summing = pdev.start(pdev.all_reduce, np.ones(2))
        pdev.work(seconds)
        summing.wait()

    with Simulator(2, cluster=CLUSTER) as device, device.trace(file):
        device.execute(train)
        assert device.now == step_ends
    assert [(event["ts"], end(event)) for event in operations(file)] == [(0, 3e6)]


def test_a_withdrawn_receive_is_cancelled_in_a_step_that_is_ok(device, file):
    with device.trace(file):
        device.execute(lambda: pdev.start(pdev.recv).cancel())
    assert states(file) == [("recv", "cancelled")]
    assert {state for _, state in story(file)} == {"ok"}


def test_an_operation_that_fails_shows_its_error(device, file):
    with pytest.raises(pdev.MismatchError), device.trace(file):
        device.execute(lambda: pdev.start(pdev.all_reduce, np.ones(pdev.rank())).wait())
    for rank in range(2):
        assert states(file, rank) == [("all_reduce", "failed")]
        assert "\nMismatchError: devices disagree" in operations(file, rank)[0]["args"]["detail"]


def test_a_start_that_is_refused_makes_no_operation(device, file):
    with pytest.raises(pdev.InvalidArgumentError), device.trace(file):
        device.execute(lambda: pdev.start(pdev.recv, 99))
    assert story(file)[1] == ("start recv", "failed")
    assert states(file) == []


@pytest.mark.parametrize(
    ("then", "error"),
    [
        (lambda receive: 1 / 0, ZeroDivisionError),
        (lambda receive: receive.wait(), pdev.DeadlockError),
        (lambda receive: None, pdev.MismatchError),
    ],
    ids=["raises", "deadlocks", "forgets"],
)
def test_a_failed_step_cancels_what_is_still_open(device, file, then, error):
    with pytest.raises(error), device.trace(file):
        device.execute(lambda: pdev.rank() or then(pdev.start(pdev.recv)))
    assert states(file) == [("recv", "cancelled")]


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_an_operation_of_a_stuck_device_is_recorded_once_as_running(file, release, is_abandoned):
    entered = threading.Event()

    def train():
        if pdev.rank() == 0:
            receive = pdev.start(pdev.recv)
            entered.set()
            release.wait()
            receive.cancel()
        elif is_abandoned:
            entered.wait()
            raise KeyError

    with pdev.ParallelDevice(2, grace=0.05) as device:
        with pytest.raises(KeyError), device.trace(file):
            (device.execute if is_abandoned else device.submit)(train)
            entered.wait()
            raise KeyError
        release.set()
    assert states(file) == [("recv", "running")]


def test_10_000_open_operations_are_all_recorded(file):
    def train():
        receives = [pdev.start(pdev.recv) for _ in range(10_000)]
        for receive in receives:
            receive.cancel()

    with pdev.ParallelDevice(1) as device, device.trace(file):
        device.execute(train)
    tracks = [event["tid"] for event in operations(file)]
    assert len(tracks) == 10_000
    assert all(a < b for a, b in itertools.pairwise(tracks))
