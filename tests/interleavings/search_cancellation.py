import pytest

from device_thread import CancellationManager
from device_thread.gate import Gate
from tests.interleavings.explorer import FoundError, together
from tests.interleavings.schedule import DeadlockError


def test_a_callback_runs_once_unless_it_came_too_late(search):
    def scenario():
        manager, ran = CancellationManager(), []
        token, _ = together(lambda: manager.register(lambda: ran.append(1)), manager.start_cancel)
        assert len(ran) == (token is not None)
        return len(ran)

    assert search(scenario, locks=3, lines=2) == {0, 1}


def test_after_deregister_a_callback_has_finished_or_never_runs(search):
    def scenario():
        manager, log = CancellationManager(), []

        def callback():
            log.append("began")
            log.append("finished")

        token = manager.register(callback)
        (removed, seen), _ = together(
            lambda: (manager.deregister(token), list(log)), manager.start_cancel
        )
        assert seen == log == ([] if removed else ["began", "finished"])
        return removed

    assert search(scenario, locks=3, lines=2) == {True, False}


def test_of_two_cancellers_one_gives_the_reason_to_the_whole_family(search):
    def scenario():
        parent, ran = CancellationManager(), []
        child = CancellationManager(parent)
        child.register(lambda: ran.append(child.reason))
        together(lambda: parent.start_cancel("a"), lambda: parent.start_cancel("b"))
        assert ran == [parent.reason]
        return parent.reason

    assert search(scenario, locks=3, lines=1) == {"a", "b"}


def waiters_and_a_canceller():
    manager = CancellationManager()
    assert together(manager.wait, manager.wait, manager.start_cancel) == (True, True, None)


def test_every_waiter_wakes(search):
    search(waiters_and_a_canceller, locks=2, lines=1)


def test_a_wait_may_time_out_at_any_moment(search):
    def scenario():
        manager = CancellationManager()
        return together(lambda: manager.wait(1), manager.start_cancel)[0]

    assert search(scenario, locks=3, lines=1) == {True, False}


def test_a_child_born_during_the_cancellation_is_cancelled(search):
    def scenario():
        parent = CancellationManager()

        def descend():
            grandchild = CancellationManager(CancellationManager(parent))
            assert grandchild.wait()
            assert grandchild.reason == "why"

        together(descend, lambda: parent.start_cancel("why"))

    search(scenario, locks=3, lines=1)


def test_parent_and_child_may_be_cancelled_at_once(search):
    def scenario():
        parent, ran = CancellationManager(), []
        child = CancellationManager(parent)
        child.register(lambda: ran.append(child.reason))
        together(lambda: parent.start_cancel("parent"), lambda: child.start_cancel("child"))
        assert ran == [child.reason]
        return child.reason

    assert search(scenario, locks=3, lines=1) == {"parent", "child"}


def test_callbacks_may_deregister_each_other(search):
    def scenario():
        a, b = CancellationManager(), CancellationManager()
        tokens = [
            a.register(lambda: b.deregister(tokens[1])),
            b.register(lambda: a.deregister(tokens[0])),
        ]
        together(a.start_cancel, b.start_cancel)

    search(scenario, locks=3, lines=1)


def test_a_planted_lost_wake_up_is_found(search, monkeypatch):
    def wait(self):
        gate = Gate()
        if not self.is_cancelled:
            self.register(gate.open)  # which may say that it is too late
            gate.wait()
        return True

    monkeypatch.setattr(CancellationManager, "wait", wait)
    with pytest.raises(FoundError) as found:
        search(waiters_and_a_canceller, locks=2)
    assert isinstance(found.value.__cause__, DeadlockError)
    assert found.value.preemptions == 1
