"""Late messages, and the choice of sends."""

import pytest

import parallel_device as pdev
from parallel_device.stress import explore, replay
from tests.stress.programs import CASES

SEARCHES = pytest.mark.parametrize("options", [{"runs": 40}, {"exhaustive": True}], ids=str)


@SEARCHES
def test_the_report_says_which_message_overtook_which(options):
    program = CASES["stop_overtakes_the_data"].buggy
    [failure] = explore(program, devices=3, **options).failures
    [step] = failure.steps
    assert step.startswith("in step 0, CPU:1's message from programs.py:")
    assert "overtakes CPU:0's message from programs.py:" in step
    assert "on its way to CPU:2's recv at" in step
    assert failure.token.startswith("pd2-")
    with pytest.raises(AssertionError):
        replay(program, failure.token)


@SEARCHES
def test_a_message_may_still_be_under_way_after_a_barrier(options):
    case = CASES["drained_after_a_barrier"]
    [failure] = explore(case.buggy, **case.options, **options).failures
    assert "is still under way at CPU:0's probe" in failure.steps[0]


def data_is_there_once_the_end_is():
    if pdev.rank():
        return pdev.send(pdev.rank(), 0, tag="data"), pdev.send(None, 0, tag="end")
    pdev.recv(tag="end"), pdev.recv(tag="end")
    return sum(pdev.recv(tag="data") for _ in range(2) if pdev.probe(tag="data", block=False))


def recv_takes_what_probe_saw():
    if pdev.rank():
        return pdev.send(pdev.rank(), 0)
    return [pdev.probe().source == pdev.recv() for _ in range(2)]


def what_is_done_stays_done():
    summing = pdev.start(pdev.all_reduce, 1)
    return summing.done() <= summing.done(), summing.wait(), summing.done()


def a_message_to_oneself_is_there_at_once():
    pdev.send(1, pdev.rank())
    return pdev.probe(block=False) is None, pdev.recv()


def a_late_match_takes_no_time():
    if pdev.rank() == 2:
        return pdev.sleep(9)
    pdev.start(pdev.send, 1, 0).wait() if pdev.rank() else pdev.recv()
    return pdev.sleep(2)


@SEARCHES
@pytest.mark.parametrize(
    "step",
    [
        data_is_there_once_the_end_is,
        recv_takes_what_probe_saw,
        what_is_done_stays_done,
        a_message_to_oneself_is_there_at_once,
    ],
)
def test_what_a_network_promises_is_kept(step, options):
    explore(lambda device: device.collect(step), devices=3, sends="buffered", **options).check()


def sleeps_between_polls():
    summing = pdev.start(pdev.all_reduce, 1)
    while not summing.done():
        pdev.sleep(0.1)
    return summing.wait()


@SEARCHES
@pytest.mark.parametrize("step", [a_late_match_takes_no_time, sleeps_between_polls])
def test_a_late_message_does_not_use_up_a_timeout(step, options):
    def program(device):
        device.collect(step, timeout=10)

    explore(program, devices=3, **options).check()


@SEARCHES
@pytest.mark.parametrize(
    ("sends", "kinds"), {"both": ["buffering"], "unbuffered": ["buffering"], "buffered": []}.items()
)
def test_a_program_may_rely_on_buffering(sends, kinds, options):
    report = explore(CASES["both_send_first"].buggy, devices=2, sends=sends, **options)
    assert [each.kind for each in report.failures] == kinds


@SEARCHES
def test_a_program_may_rely_on_sends_that_wait(options):
    case = CASES["stop_overtakes_the_data"]
    explore(case.buggy, devices=3, sends="unbuffered", **options).check()


def test_a_token_remembers_that_no_send_is_buffered():
    def step():
        if pdev.rank():
            return pdev.send(pdev.rank(), 0)
        return pdev.recv(), pdev.recv()

    def program(device):
        return device.collect(step)

    [failure] = explore(program, devices=3, sends="unbuffered", runs=20).failures
    assert failure.steps[0] == "every send waits for its recv"
    with pytest.raises(pdev.MismatchError, match="depends on the schedule"):
        replay(program, failure.token)


def test_a_device_that_polls_for_ever_is_a_hang():
    def step():
        while pdev.probe(block=False) is None:
            pass

    report = explore(lambda device: device.execute(step), exhaustive=True, max_switches=300)
    assert ([each.kind for each in report.failures], report.complete) == (["hang"], False)


@SEARCHES
def test_polling_a_collective_whose_members_disagree_finds_the_mismatch(options):
    def step():
        summing = pdev.start(pdev.all_reduce, [0] * (1 + pdev.rank()))
        while not summing.done():
            pass
        summing.wait()

    report = explore(lambda device: device.execute(step), devices=2, **options)
    assert [each.kind for each in report.failures] == ["mismatch"]


@SEARCHES
def test_a_failure_stops_a_sibling_that_would_run_for_ever(options):
    def step():
        if pdev.rank() == 0:
            raise KeyError(pdev.recv())
        pdev.send(1, 0)
        while True:
            pdev.check_cancelled()

    options = options | {"runs": 3, "max_switches": 5000}
    report = explore(lambda device: device.execute(step), devices=2, **options)
    assert [type(each.error) for each in report.failures] == [KeyError]
