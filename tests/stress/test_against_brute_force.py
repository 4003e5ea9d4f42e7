"""The search reaches exactly the outcomes that trying every interleaving reaches."""

import pytest

import parallel_device as pdev
from parallel_device.stress import explore
from parallel_device.stress.delivery.questions import Question
from parallel_device.stress.exploration import Exploration
from parallel_device.stress.settings import Settings
from tests.stress import brute_force


def recording(lists, outcomes):
    def program(device):
        try:
            outcomes.append(tuple(device.collect(lambda: brute_force.perform(lists))))
        except (pdev.DeadlockError, pdev.MismatchError):
            outcomes.append(brute_force.FAILS)

    return program


def reached(lists, sends, **options):
    outcomes = []
    report = explore(recording(lists, outcomes), devices=len(lists), sends=sends, **options)
    assert report.ok, report
    assert report.complete == options.get("exhaustive", False)
    return outcomes


def check(seed, sends):
    lists = brute_force.program(seed)
    possible = brute_force.outcomes(lists, sends == "buffered")
    searched = reached(lists, sends, exhaustive=True)[1:-1]  # it has a plain run at each end
    assert set(searched) == possible, seed
    assert set(reached(lists, sends, runs=3)) <= possible, seed


@pytest.mark.parametrize("sends", ["buffered", "unbuffered"])
@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(20, 200, 20))]
)
def test_every_outcome_is_reached_and_no_other(first, sends):
    for seed in range(first, first + 20):
        check(seed, sends)


def test_the_check_notices_a_search_that_forgets_later_senders(monkeypatch):
    monkeypatch.setattr(Question, "has_rival", False)
    with pytest.raises(AssertionError):
        [check(seed, "buffered") for seed in range(200)]


@pytest.mark.parametrize("jobs", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_jobs_reach_them_all_together(jobs):
    settings = {
        size: Settings.checked(size, None, 0, 0, "calls", False, None, 9999, 20, True, "buffered")
        for size in (2, 3, 4)
    }
    for seed in range(20):
        lists, outcomes = brute_force.program(seed), []
        for job in range(jobs):
            search = Exploration(
                recording(lists, outcomes), settings[len(lists)], None, (job, jobs)
            )
            search.run(lambda done: None)
            assert search.report().complete
        assert set(outcomes) == set(reached(lists, "buffered", exhaustive=True)), seed


def test_a_hopeless_receive_from_oneself_hides_no_outcome():
    check(763, "buffered")
