"""How many runs a search takes, when it is complete, and what it says when it is not."""

import itertools

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.runtime.matching.transport import Transport
from parallel_device.stress import explore, replay
from parallel_device.stress.checking import Checker
from parallel_device.stress.exploration import Exploration
from parallel_device.stress.rounds import ExhaustiveRound
from parallel_device.stress.running import Runner
from parallel_device.stress.settings import Settings


def search(step, devices, **options):
    """The report, and what the devices returned in each run but the plain ones at either end."""
    results = []

    def program(device):
        results.append(tuple(device.collect(step)))

    options = {"exhaustive": True, "sends": "buffered"} | options
    return explore(program, devices=devices, **options), results[1:-1]


def from_all():
    if pdev.rank():
        return pdev.send(pdev.rank(), 0)
    return tuple(pdev.recv() for _ in range(1, pdev.size()))


def test_each_order_of_senders_is_tried_once_with_each_kind_of_sends():
    report, results = search(from_all, 5, sends="both")
    assert (report.complete, report.runs, report.warnings) == (True, 48, [])
    assert sorted(each[0] for each in results) == sorted(
        [*itertools.permutations((1, 2, 3, 4))] * 2
    )
    assert "for devices that share no Python state" in str(report)


def test_receivers_that_do_not_affect_each_other_multiply():
    def step():
        if pdev.rank() > 1:
            return pdev.send(pdev.rank(), 0), pdev.send(pdev.rank(), 1)
        return pdev.recv(), pdev.recv()

    report, results = search(step, 4)
    assert (report.complete, report.runs, len(set(results))) == (True, 4, 4)


def test_without_a_race_there_is_one_run_for_each_kind_of_sends():
    def halo():
        sides = [(pdev.rank() + way) % pdev.size() for way in (1, -1)]
        operations = [pdev.start(pdev.recv, side, tag=pdev.ANY_TAG) for side in sides]
        operations += [pdev.start(pdev.send, 1, side) for side in sides]
        return [each.wait() for each in operations]

    assert search(halo, 5, sends="both")[0].runs == 2
    report, _ = search(lambda: [pdev.all_reduce(n) for n in range(100)], 8, sends="both")
    assert (report.complete, report.runs) == (True, 1)


def test_a_sender_that_waits_for_another_match_can_still_come_first():
    def step():
        if pdev.rank() == 0:
            return pdev.recv(), pdev.recv()
        if pdev.rank() == 1:
            return pdev.send(pdev.recv(), 0)
        return pdev.send("early", 0), pdev.send("late", 1)

    report, results = search(step, 3)
    assert report.complete
    assert sorted(each[0] for each in results) == [("early", "late"), ("late", "early")]


def test_a_failure_does_not_hide_the_outcome_that_avoids_it():
    passed = []

    def step():
        if pdev.rank() == 0:
            assert pdev.recv() == "late"
            return passed.append(pdev.recv())
        if pdev.rank() == 1:
            return pdev.send(pdev.recv(), 0)
        return pdev.send("early", 0), pdev.send("late", 1)

    report, _ = search(step, 3)
    assert ([each.kind for each in report.failures], report.complete) == (["error"], True)
    assert passed == ["early"]


def test_a_search_that_cannot_finish_says_how_far_it_got():
    report, _ = search(from_all, 5, runs=6)
    assert (report.ok, report.complete, report.runs, report.assumptions) == (True, False, 6, [])
    assert report.warnings == [
        "the search on 5 devices is not complete: it ended at its limit on runs, after 6 runs, "
        "roughly 25% of the way through with buffered sends, and with at least 3 to go"
    ]
    assert search(from_all, 4, runs=6)[0].assumptions[-1] == "if every send is buffered"
    assert not search(from_all, 4, runs=6, sends="both")[0].complete
    assert not search(from_all, (3, 5), runs=6)[0].complete


def test_a_search_says_when_only_runs_with_faults_are_left():
    settings = Settings.checked(4, None, 0, 1, "calls", False, None, 9999, 20, True, "buffered")
    with Runner(lambda device: device.execute(pdev.barrier), 9999, 20) as runner:
        round_ = ExhaustiveRound(Checker(runner, False), settings, settings.plain(4), (0, 1))
        list(itertools.islice(round_, 3))  # the plain run, one fault, and the only outcome
    assert round_.progress() == "after 1 run without a fault, with runs that have one still to go"


def test_a_duration_or_a_hang_ends_a_search():
    report, _ = search(from_all, 9, duration=0.01)
    assert (report.complete, "limit on duration" in report.warnings[0]) == (False, True)

    def step():
        is_stuck = from_all() == (2, 1)
        while is_stuck:
            pdev.check_cancelled()

    report, _ = search(step, 3, max_switches=500)
    assert (report.complete, "ended at a hang" in report.warnings[0]) == (False, True)
    assert report.failures[0].confirmed


def polls_a_probe():
    if pdev.rank():
        return pdev.send(1, 0)
    while pdev.probe(block=False) is None:
        pdev.sleep(1)
    return pdev.recv()


def polls_a_collective():
    summing = pdev.start(pdev.all_reduce, 1)
    while not summing.done():
        pass
    return summing.wait()


def polls_two_receives():
    if pdev.rank():
        return [pdev.send(1, 0, tag=tag) for tag in (0, 1)]
    left = [pdev.start(pdev.recv, 1, tag=tag) for tag in (1, 0)]
    while left:
        left = [each for each in left if not (each.done() and each.wait())]
    return None


def polls_by_cancelling():
    if pdev.rank():
        return pdev.send(1, 0)
    while (receiving := pdev.start(pdev.recv)).cancel():
        pass
    return receiving.wait()


@pytest.mark.parametrize(
    "step", [polls_a_probe, polls_a_collective, polls_two_receives, polls_by_cancelling]
)
def test_a_loop_that_polls_does_not_make_the_search_endless(step):
    report, _ = search(step, 2, sends="both")
    assert (report.ok, report.complete) == (True, True), report
    assert report.runs <= 20
    assert "polled in vain 20 times" in report.assumptions[-1]


def test_a_loop_that_gives_up_is_tried_with_every_number_of_misses():
    def step():
        if pdev.rank():
            return pdev.send(1, 0)
        tries = next((n for n in range(5) if pdev.probe(block=False)), "gave up")
        return tries, pdev.recv()

    report, results = search(step, 2)
    assert (report.complete, "polled" in str(report)) == (True, False)
    assert sorted(str(each[0][0]) for each in results) == ["0", "1", "2", "3", "4", "gave up"]


def test_a_loop_that_waits_does_not_stand_for_a_short_one_before_it():
    def step():
        if pdev.rank():
            return pdev.send(1, 0)
        receiving = pdev.start(pdev.recv, 1)
        tries = next((n for n in range(3) if receiving.done()), 3)
        while not receiving.done():
            pass
        return tries * receiving.wait()

    report, results = search(step, 2)
    assert (report.complete, {each[0] for each in results}) == (True, {0, 1, 2, 3})


def test_a_send_past_the_buffers_limit_may_get_its_room_from_either_receive(monkeypatch):
    def step():
        if pdev.rank() < 2:
            return tuple(pdev.recv(with_source=True)[0] for _ in range(2 - pdev.rank()))
        if pdev.rank() == 2:
            return pdev.send(0, 0), pdev.send(0, 1), pdev.send(0, 3)
        return pdev.send(pdev.recv(2), 0)

    monkeypatch.setattr(Transport, "buffer_messages", 1)
    report, results = search(step, 4)
    assert (report.complete, {each[0] for each in results}) == (True, {(2, 3), (3, 2)})


@pytest.mark.parametrize(
    ("limit", "is_wrong", "complete"),
    [(None, lambda n: n == 1, True), (25, lambda n: n == 25, False), (30, lambda n: n == 2, False)],
    ids=["one miss", "giving up", "a long loop"],
)
def test_a_loop_that_was_taken_for_a_wait_is_also_tried_with_other_misses(
    limit, is_wrong, complete
):
    def step():
        if pdev.rank():
            return pdev.send(1, 0)
        receiving, misses = pdev.start(pdev.recv, 1), 0
        while misses != limit and not receiving.done():
            misses += 1
        assert not is_wrong(misses)
        return receiving.wait()

    def program(device):
        return device.collect(step)

    report = explore(program, devices=2, exhaustive=True)
    assert (report.complete, "a proof only" in str(report)) == (complete, False)
    with pytest.raises(AssertionError):
        replay(program, report.failures[0].token)


def test_a_loop_that_only_a_late_message_leads_to_is_tried_with_other_misses_too():
    def step():
        order = from_all()
        summing = pdev.start(pdev.all_reduce, 1)
        assert order != (2, 1) or any(summing.done() for _ in range(30))
        summing.wait()

    def program(device):
        device.execute(step)

    report = explore(program, devices=3, exhaustive=True, sends="buffered")
    assert not report.complete
    with pytest.raises(AssertionError):
        replay(program, report.failures[0].token)


def test_a_loop_that_falls_back_on_wait_any_has_given_up():
    def step():
        if pdev.rank():
            return pdev.send(1, 0)
        receives = [pdev.start(pdev.recv, source) for source in (1, 2)]
        if not any(receives[0].done() for _ in range(30)):
            pdev.wait_any(receives)
        return [each.wait() for each in receives]

    report, _ = search(step, 3)
    assert (report.complete, "taken to be a wait" in report.warnings[0]) == (False, True)


def test_a_proof_says_that_it_took_a_sleeping_loop_for_a_wait():
    report = explore(lambda d: d.execute(polls_a_probe, timeout=60), devices=2, exhaustive=True)
    assert "slept for a hundredth of the timeout" in report.assumptions[-1]
    assert "20 times" not in str(report)


@pytest.mark.parametrize("out", [None, np.zeros(1)])
def test_a_proof_says_that_it_rests_on_no_read_of_a_lent_out(out):
    def step():
        pdev.start(pdev.all_reduce, np.ones(1), out=out if pdev.rank() else None).wait()

    report, _ = search(step, 2)
    assert (report.complete, "reads the out" in str(report)) == (True, out is not None)


@pytest.mark.parametrize(("sends", "tried"), [("both", "buffered"), ("unbuffered", "unbuffered")])
def test_a_proof_says_how_little_it_varied_after_a_fault(sends, tried):
    report, _ = search(pdev.barrier, 2, faults=True, sends=sends)
    assert f"Those with one were made in rank order, with sends {tried}" in str(report)


def test_a_busy_device_that_hurries_a_failure_is_not_called_a_polling_loop():
    def step():
        if pdev.rank() == 0:
            raise KeyError(pdev.recv())
        pdev.send(1, 0)
        for _ in range(2500):
            pdev.sleep(0)

    assert "made thousands of calls" in search(step, 2, sends="unbuffered")[0].warnings[0]


def test_faults_do_not_keep_the_search_waiting():
    def program(device):
        for _ in range(5):
            device.collect(pdev.barrier)
        return device.collect(from_all)

    for options in {"exhaustive": True}, {"runs": 9}:
        assert explore(program, devices=3, faults=True, **options).failures[0].run < 12


def test_a_long_loop_that_was_no_wait_is_no_proof():
    def step():
        if pdev.rank() == 0:
            return pdev.recv(), pdev.recv()
        for _ in range(30 * (pdev.rank() == 1)):
            pdev.probe(block=False)
        return pdev.send(pdev.rank(), 0)

    report, _ = search(step, 3)
    assert (report.complete, "taken to be a wait" in report.warnings[0]) == (False, True)


@pytest.mark.parametrize(("calls", "is_complete"), [(1500, True), (2500, False)])
def test_a_receive_is_held_back_for_a_busy_sender_but_not_for_ever(calls, is_complete):
    def step():
        for _ in range(calls * (pdev.rank() == 2)):
            pdev.check_cancelled()
        return from_all()

    report, results = search(step, 3)
    assert (report.complete, (2, 1) in [each[0] for each in results]) == (is_complete, is_complete)
    assert is_complete or "made thousands of calls" in report.warnings[0]


def test_a_loop_that_polls_and_communicates_ends_the_search_unproved(monkeypatch):
    def step():
        summing = pdev.start(pdev.all_reduce, 1)
        while pdev.all_reduce(pdev.rank() == 0 and not summing.done(), "max", over=[1, 0]):
            pass
        return summing.wait()

    monkeypatch.setattr("parallel_device.stress.exhaustive.MAX_DEPARTURES", 5)
    report, _ = search(step, 2)
    assert (report.ok, report.complete, report.runs) == (True, False, 6)
    assert "goes on communicating" in report.warnings[0]


def test_a_device_that_spins_on_shared_state_does_not_hold_up_messages():
    def program(device):
        stop = []

        def step():
            if pdev.rank() == 0:
                return stop.append(pdev.recv())
            pdev.send(1, 0)
            while not stop:
                pdev.check_cancelled()
            return None

        device.execute(step)

    explore(program, devices=2, exhaustive=True, sends="buffered").check()


@pytest.mark.parametrize("changes_after", [1, 3])
@pytest.mark.parametrize("how", ["tags", "senders", "result", "error"])
def test_a_program_that_does_not_repeat_itself_is_told_so(how, changes_after):
    runs = itertools.count()

    def program(device):
        is_late = next(runs) == changes_after
        tag, silent = int(is_late and how == "tags"), int(is_late and how == "senders")

        def step():
            if pdev.rank() > silent:
                pdev.send(1, 0, tag=tag)
            for _ in range(3 - silent) if pdev.rank() == 0 else ():
                pdev.recv(tag=tag)

        device.execute(step)
        assert not (is_late and how == "error")
        return is_late and how == "result"

    report = explore(program, devices=4, exhaustive=True)
    assert (report.ok, report.complete) == (False, False)
    assert report.warnings[0].endswith("the program does not repeat itself")
    assert "state that outlives a run" in str(report.failures[0])


def test_a_program_that_changes_after_its_last_choice_is_not_proved():
    runs = itertools.count()

    def program(device):
        device.collect(from_all)
        if next(runs) >= 2:
            device.execute(pdev.barrier)

    report = explore(program, devices=3, exhaustive=True)
    assert (report.ok, report.complete) == (False, False)
    assert report.warnings[0].endswith("the program does not repeat itself")
    assert "simply run in rank order" not in str(report)


def test_a_failure_of_a_search_is_shrunk_and_replays():
    def program(device):
        assert device.collect(from_all)[0][:2] != (1, 4)

    [failure] = explore(program, devices=5, exhaustive=True).failures
    [step] = failure.steps
    assert "CPU:4's message from test_exhaustive.py:" in step
    assert "overtakes CPU:2's message" in step
    with pytest.raises(AssertionError):
        replay(program, failure.token)


def test_a_search_keeps_faults_and_other_checks():
    def program(device):
        try:
            return device.collect(lambda: pdev.all_reduce(np.float64(1)))[0]
        except Exception:
            return 0

    report = explore(program, devices=2, exhaustive=True, faults=True, same_across_devices=True)
    assert [each.kind for each in report.failures] == ["device_count", "recovery"]


def test_jobs_divide_a_search_evenly():
    settings = Settings.checked(6, None, 0, 0, "calls", False, None, 9999, 20, True, "buffered")
    counts = []
    for job in range(3):
        part = Exploration(lambda device: len(device.collect(from_all)), settings, None, (job, 3))
        part.run(lambda done: None)
        counts.append(part.report().runs)
    assert counts == [40, 40, 40]


def test_a_search_between_lines_is_refused_with_the_reason():
    with pytest.raises(pdev.InvalidArgumentError, match=r"between lines.*share no Python state"):
        explore(len, exhaustive=True, preempt="lines")
