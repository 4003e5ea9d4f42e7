"""Started calls, polls and probes, in whole steps on the real backend."""

import pytest

import parallel_device as pdev
from device_thread import CancellationManager, CancelledError, DeadlockError, MismatchError
from parallel_device.rules.folding import Fold
from parallel_device.runtime.matching.mailboxes import Mailboxes
from parallel_device.runtime.matching.transport import Transport
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.waits import Waits
from tests.interleavings.explorer import FoundError, attempt, together
from tests.interleavings.primitives import point
from tests.interleavings.steps import cancelled_meanwhile, devices, large_array, total


def step(*programs):
    """Run one program on each device, and return their results."""
    with devices(len(programs)) as device:
        return attempt(
            lambda: (*device.collect(lambda: programs[pdev.rank()]()),),
            DeadlockError,
            MismatchError,
        )


def start_total(scale=1):
    return pdev.start(pdev.all_reduce, scale * 10 ** pdev.rank())


def poll(operation):
    while not operation.done():
        pass
    return operation.wait()


# Collectives


def test_collectives_may_be_waited_for_in_opposite_orders(search):
    def forwards():
        first, second = start_total(), start_total(2)
        return first.wait(), second.wait()

    def backwards():
        first, second = start_total(), start_total(2)
        return second.wait(), first.wait()

    outcomes = search(lambda: step(forwards, backwards), locks=2, lines=1, strict=True)
    assert outcomes == {((11, 22), (22, 11))}


def test_started_and_blocking_collectives_match_in_the_order_of_their_starts(search):
    def start_then_block():
        first = start_total()
        second = total()
        return first.wait(), second

    def block_then_start():
        return total(), start_total(2).wait()

    outcomes = search(lambda: step(start_then_block, block_then_start), lines=1, strict=True)
    assert outcomes == {((11, 21), (11, 21))}


def wait_then_send():
    summing = start_total()
    summing.done()
    pdev.send(summing.wait(), 1)


def start_then_receive():
    summing = start_total()
    return pdev.recv(0), summing.wait()


def one_waiter():
    assert step(wait_then_send, start_then_receive) == (None, (11, 11))


def test_a_collective_ends_though_only_one_member_waits_for_it(search):
    search(one_waiter, lines=1)


def test_a_poll_loses_no_work_that_is_handed_out_within_one_of_its_lines(search, monkeypatch):
    # Without the GIL, another thread may move between the read and the write of a single line.
    def get(operation):
        return vars(operation).get("work")

    def put(operation, work):
        point()
        vars(operation)["work"] = work

    monkeypatch.setattr(Operation, "work", property(get, put), raising=False)
    search(one_waiter, locks=1)


def test_a_planted_offer_of_work_that_wakes_nobody_is_found(search, monkeypatch):
    real = Waits.hand_out
    monkeypatch.setattr(Waits, "hand_out", lambda step, to, work, most: real(step, to, work, 0))
    with pytest.raises(FoundError, match="DeadlockError"):
        search(one_waiter, locks=1)


def test_loops_on_done_bring_a_collective_about(search):
    def loop():
        return poll(start_total())

    assert search(lambda: step(loop, loop), lines=1, strict=True) == {(11, 11)}


def test_a_loop_on_done_ends_when_the_sibling_returns_instead(search):
    outcomes = search(lambda: step(lambda: poll(start_total()), list), lines=1, strict=True)
    assert outcomes == {DeadlockError}


def test_a_poll_is_not_upset_by_siblings_that_return_during_it(search, monkeypatch):
    # Without the GIL, another thread may move while a built-in function iterates over a set.
    class Ranks(set):
        def __iter__(self):
            for rank in super().__iter__():
                yield rank
                point()

    def init(waits, topology):
        real_init(waits, topology)
        waits.returned = Ranks()

    def loop():
        return poll(pdev.start(pdev.barrier, over=[1, 2]))

    real_init = Waits.__init__
    monkeypatch.setattr(Waits, "__init__", init)
    assert search(lambda: step(list, loop, list), locks=1, strict=True) == {DeadlockError}


def test_a_loop_on_done_races_with_a_cancellation(search):
    def loop():
        return poll(pdev.start(pdev.recv))

    outcomes = search(lambda: cancelled_meanwhile(loop), locks=1, strict=True)
    assert outcomes == {CancelledError}


@pytest.mark.parametrize("sibling", [total, start_total], ids=["waits", "forgets too"])
def test_a_forgotten_collective_is_a_mismatch_even_if_it_took_place(search, sibling):
    outcomes = search(lambda: step(start_total, sibling), lines=1, strict=True)
    assert outcomes == {MismatchError}


# Lent buffers


@pytest.fixture
def touches(workers, monkeypatch):
    """Gets an item whenever a worker has written a slice."""
    real_into, touches = Fold.into, []
    monkeypatch.setattr(Fold, "into", lambda *args: touches.append(real_into(*args)))
    return touches


def large_total(meanwhile=list):
    x = large_array()
    summing = pdev.start(pdev.all_reduce, x, out=x)
    meanwhile()
    summing.wait()
    assert x[0] == x[-1] == 11


def lend(touches, program, *, cancel):
    """How a step ends, and whether its workers had written any slice by then."""
    manager = CancellationManager()

    def host():
        ending = attempt(
            lambda: len(device.collect(program, cancellation=manager)), CancelledError, KeyError
        )
        was_touched = bool(touches)
        touches.clear()
        return ending, was_touched

    with devices(2) as device:
        outcome = together(host, manager.start_cancel)[0] if cancel else host()
    assert not touches, "a lent buffer was written after its step had ended"
    return outcome


def test_no_buffer_is_written_after_a_cancelled_step(search, touches):
    outcomes = search(lambda: lend(touches, large_total, cancel=True), lines=1, strict=True)
    assert outcomes == {(2, True), (CancelledError, False), (CancelledError, True)}


def test_no_buffer_is_written_after_its_lender_has_failed_the_step(search, touches):
    def fail_on_rank_1():
        if pdev.rank():
            raise KeyError

    def scenario():
        return lend(touches, lambda: large_total(fail_on_rank_1), cancel=False)

    assert search(scenario, lines=1, strict=True) == {(KeyError, False), (KeyError, True)}


def test_wait_returns_only_when_both_workers_have_finished(search, workers):
    def scenario():
        workers.clear()
        assert step(large_total, large_total) == (None, None)
        return len(set(workers))

    assert search(scenario, lines=1, strict=True) == {1, 2}


# Messages


def send_hello():
    pdev.send("hello", 0)


def test_a_single_poll_sees_a_message_or_leaves_it_for_the_wait(search):
    def look_once():
        receiving = pdev.start(pdev.recv, 1)
        return receiving.done(), receiving.wait()

    outcomes = search(lambda: step(look_once, send_hello)[0], lines=1, strict=True)
    assert outcomes == {(False, "hello"), (True, "hello")}


def test_wait_any_goes_on_while_any_of_its_senders_runs(search):
    def take_one():
        receives = [pdev.start(pdev.recv, source) for source in (1, 2)]
        message = receives.pop(pdev.wait_any(receives)).wait()
        return message, receives[0].cancel()

    outcomes = search(lambda: step(take_one, list, send_hello)[0], lines=1, strict=True)
    assert outcomes == {("hello", True)}


def test_wait_any_gives_a_collective_or_a_message_that_is_done(search):
    def take_both():
        operations = [pdev.start(pdev.recv, 1), start_total()]
        first = pdev.wait_any(operations)
        assert operations[first].done()
        assert [operation.wait() for operation in operations] == ["hello", 11]
        return first

    def give_both():
        summing = start_total()
        send_hello()
        summing.wait()

    assert search(lambda: step(take_both, give_both)[0], lines=1, strict=True) == {0, 1}


def wait_for_either():
    pdev.wait_any([pdev.start(pdev.recv, tag=tag) for tag in "ab"])


@pytest.mark.parametrize("sibling", [list, wait_for_either])
def test_wait_any_is_a_deadlock_once_nobody_can_send(search, sibling):
    assert search(lambda: step(wait_for_either, sibling), lines=1, strict=True) == {DeadlockError}


def cancel_meets_send():
    def withdraw():
        receiving = pdev.start(pdev.recv, 1)
        withdrawn = receiving.cancel()
        assert (pdev.recv(1) if withdrawn else receiving.wait()) == "hello"
        return withdrawn

    outcome = step(withdraw, send_hello)
    assert outcome in ((True, None), (False, None))
    return outcome[0]


@pytest.mark.parametrize("room", [0, 1])
def test_of_a_cancel_and_a_send_one_wins_and_the_message_is_kept(search, monkeypatch, room):
    monkeypatch.setattr(Transport, "buffer_messages", room)
    assert search(cancel_meets_send, locks=2, lines=1, strict=True) == {False, True}


def test_a_planted_cancel_that_always_wins_is_found(search, monkeypatch):
    real = Mailboxes.withdraw
    monkeypatch.setattr(Mailboxes, "withdraw", lambda *args: real(*args) or True)
    with pytest.raises(FoundError):
        search(cancel_meets_send, locks=2)


def test_a_forgotten_receive_is_a_mismatch_even_if_its_message_came(search):
    outcomes = search(lambda: step(lambda: pdev.start(pdev.recv), send_hello), lines=1, strict=True)
    assert outcomes == {MismatchError}


@pytest.mark.parametrize("block", [True, False])
@pytest.mark.parametrize("room", [0, 1])
def test_a_probe_shows_the_message_and_leaves_it(search, monkeypatch, block, room):
    def look_then_take():
        while (found := pdev.probe(tag=pdev.ANY_TAG, block=block)) is None:
            assert not block
        return found, pdev.recv(found.source, tag=found.tag)

    monkeypatch.setattr(Transport, "buffer_messages", room)
    outcomes = search(lambda: step(look_then_take, send_hello), lines=1, strict=True)
    assert outcomes == {(((1, 0, 5), "hello"), None)}


def test_a_probe_is_a_deadlock_once_nobody_can_send(search):
    assert search(lambda: step(pdev.probe, list), lines=1, strict=True) == {DeadlockError}


def test_started_sends_need_no_buffer_and_keep_their_order(search, monkeypatch):
    def swap():
        other = 1 - pdev.rank()
        sends = [pdev.start(pdev.send, tag, other, tag=tag) for tag in "ab"]
        received = pdev.recv(other, tag=pdev.ANY_TAG) + pdev.recv(other, tag=pdev.ANY_TAG)
        for send in sends:
            send.wait()
        return received

    monkeypatch.setattr(Transport, "buffer_messages", 0)
    assert search(lambda: step(swap, swap), lines=1, strict=True) == {("ab", "ab")}


def test_a_held_send_whose_recipient_returns_is_a_mismatch(search, monkeypatch):
    def send():
        pdev.start(pdev.send, "hello", 1).wait()

    monkeypatch.setattr(Transport, "buffer_messages", 0)
    assert search(lambda: step(send, list), lines=1, strict=True) == {MismatchError}
