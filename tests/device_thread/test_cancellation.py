import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from device_thread import CancellationManager, InvalidArgumentError


def test_every_callback_and_child_is_cancelled_once():
    parent = CancellationManager()
    children = [CancellationManager(parent) for _ in range(5)]
    ran = []
    for number, manager in enumerate([parent] * 3 + children):
        manager.register(partial(ran.append, number))
    parent.start_cancel("first")
    parent.start_cancel("second")
    assert sorted(ran) == list(range(8))
    assert {(each.is_cancelled, each.reason) for each in [parent, *children]} == {(True, "first")}


def test_a_late_callback_is_never_called_and_a_late_child_is_born_cancelled():
    manager, ran = CancellationManager(), []
    manager.start_cancel()
    assert manager.register(lambda: ran.append(1)) is None
    manager.start_cancel()
    assert ran == []
    assert CancellationManager(manager).is_cancelled


def test_a_child_cancels_neither_parent_nor_sibling():
    parent = CancellationManager()
    child, sibling = CancellationManager(parent), CancellationManager(parent)
    child.start_cancel()
    assert [each.is_cancelled for each in (child, parent, sibling)] == [True, False, False]


def test_cancellation_passes_down_a_long_chain_that_nobody_else_holds():
    root = leaf = CancellationManager()
    for _ in range(2000):
        leaf = CancellationManager(leaf)
    root.start_cancel()
    assert leaf.is_cancelled


def test_a_parent_keeps_no_child_alive(no_collector):
    parent = CancellationManager()
    child = weakref.ref(CancellationManager(parent))
    assert child() is None


@pytest.mark.parametrize("remove", ["deregister", "try_deregister"])
def test_a_removed_callback_does_not_run(remove):
    manager, other, ran = CancellationManager(), CancellationManager(), []
    token = manager.register(lambda: ran.append(1))
    other.register(list)
    assert not getattr(other, remove)(token)
    assert getattr(manager, remove)(token)
    assert not getattr(manager, remove)(token)
    manager.start_cancel()
    assert ran == []


def test_a_callback_that_raises_does_not_stop_the_rest(capsys):
    manager, ran = CancellationManager(), []
    manager.register(lambda: 1 / 0)
    manager.register(lambda: ran.append(1))
    manager.start_cancel()
    assert ran == [1]
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_ctrl_c_in_a_callback_is_raised_after_the_rest_have_run():
    def interrupted():
        raise KeyboardInterrupt

    manager, ran = CancellationManager(), []
    manager.register(interrupted)
    manager.register(lambda: ran.append(1))
    with pytest.raises(KeyboardInterrupt):
        manager.start_cancel()
    assert ran == [1]


def test_a_callback_may_use_its_own_manager():
    manager, seen = CancellationManager(), []

    def callback():
        manager.start_cancel()
        seen.extend([manager.is_cancelled, manager.register(list), manager.deregister(token)])

    token = manager.register(callback)
    manager.start_cancel()
    assert seen == [True, None, False]


def test_only_deregister_waits_for_a_running_callback(release):
    manager, entered, ended = CancellationManager(), threading.Event(), []
    token = manager.register(lambda: (entered.set(), release.wait(), ended.append(1)))
    with ThreadPoolExecutor(2) as pool:
        pool.submit(manager.start_cancel)
        entered.wait()
        assert not manager.try_deregister(token)
        waiter = pool.submit(lambda: (manager.deregister(token), list(ended)))
        with pytest.raises(TimeoutError):
            waiter.result(0.05)
        release.set()
        assert waiter.result() == (False, [1])


def test_callbacks_on_two_threads_may_deregister_each_other():
    managers, both = [CancellationManager(), CancellationManager()], threading.Barrier(2)
    answers = []

    def remove(index):
        both.wait()
        answers.append(managers[index].deregister(tokens[index]))

    tokens = [managers[0].register(partial(remove, 1)), managers[1].register(partial(remove, 0))]
    threads = [threading.Thread(target=each.start_cancel, daemon=True) for each in managers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(10)
    assert answers == [False, False]


def test_wait_ends_on_cancellation_or_timeout():
    parent = CancellationManager()
    child = CancellationManager(parent)
    assert not child.wait(0.01)
    with ThreadPoolExecutor(3) as pool:
        waiters = [pool.submit(child.wait) for _ in range(3)]
        parent.start_cancel()
        assert [waiter.result() for waiter in waiters] == [True] * 3


def test_under_contention_a_callback_runs_once_unless_it_was_removed(eager_switching):
    def contend(manager, start, ran, worker):
        due = []
        start.wait()
        for number in range(40):
            token = manager.register(partial(ran.append, (worker, number)))
            if token is not None and not (number % 2 and manager.deregister(token)):
                due.append((worker, number))
        manager.start_cancel()
        return due

    with ThreadPoolExecutor(8) as pool:
        for _ in range(30):
            ran = []
            run = partial(contend, CancellationManager(), threading.Barrier(8), ran)
            due = [key for keys in pool.map(run, range(8)) for key in keys]
            assert sorted(ran) == due


def test_bad_arguments_are_named():
    with pytest.raises(InvalidArgumentError, match="parent"):
        CancellationManager(threading.Event())
    with pytest.raises(InvalidArgumentError, match="callback"):
        CancellationManager().register(None)
    with pytest.raises(InvalidArgumentError, match="timeout"):
        CancellationManager().wait(-1)
