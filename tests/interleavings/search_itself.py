"""The search, on programs whose schedules are known."""

import itertools

import pytest

from tests.interleavings import modules
from tests.interleavings.explorer import FoundError, together
from tests.interleavings.primitives import Lock, point, sleep
from tests.interleavings.schedule import DeadlockError


def test_with_enough_preemptions_every_order_is_seen(search):
    def scenario():
        log = []

        def write(letter):
            for _ in range(3):
                point()
                log.append(letter)

        together(lambda: write("a"), lambda: write("b"))
        return tuple(log)

    assert search(scenario, locks=5) == set(itertools.permutations("aaabbb"))


def test_a_race_between_two_lines_needs_the_search_of_lines(search):
    def scenario():
        count = [0]

        def add():
            seen = count[0]
            count[0] = seen + 1

        together(add, add)
        return count[0]

    assert search(scenario, locks=2) == {2}
    assert search(scenario, lines=1) == {1, 2}


def test_a_deadlock_is_told_with_its_schedule(search):
    def take(outer, inner):
        with outer, inner:
            pass

    def scenario():
        a, b = Lock(), Lock()
        together(lambda: take(a, b), lambda: take(b, a))

    with pytest.raises(FoundError, match=r"main is preempted at search_itself.py:\d+") as found:
        search(scenario, locks=1)
    assert isinstance(found.value.__cause__, DeadlockError)


def test_loops_that_poll_starve_nobody(search):
    def scenario():
        sent = []

        def poll():
            while not sent:
                sleep(0)

        together(poll, poll, lambda: sent.append(1))

    search(scenario, locks=2, lines=1)


def test_a_poll_may_be_repeated_before_anybody_else_has_moved(search):
    def scenario():
        sent = []

        def look_again():
            sleep(0)
            return bool(sent)

        return together(look_again, lambda: sent.append(1))[0]

    assert search(scenario, locks=1) == {False, True}


def test_every_module_in_which_threads_meet_is_watched():
    # By the last part of their names, so that a module may move to another package.
    watched = {module.__name__.rpartition(".")[2] for module in modules.where_threads_meet()}
    assert watched >= {
        *("cancellation", "gate", "handshake", "thread"),
        *("call", "clock", "operation", "step", "threads", "waits"),
        *("mailboxes", "meetings", "messages", "operations"),
        *("futures", "request", "runner", "sequence", "starting", "submissions", "waiting"),
        *("feed", "output"),
    }


def test_a_scenario_with_one_schedule_fails(search):
    with pytest.raises(AssertionError, match="only one schedule"):
        search(lambda: None, locks=2)


def test_a_scenario_that_does_not_repeat_itself_fails(search):
    runs = itertools.count()

    def scenario():
        together(point, point, *[point] * (next(runs) % 2))

    with pytest.raises(AssertionError, match="repeat"):
        search(scenario, locks=1)
