"""`start`, `Operation`, `wait_any`, `probe` and `ANY_TAG`, when all goes well."""

import functools
import inspect
import threading
import weakref

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.simulation import Phantom
from tests.contract.arrays import LARGE, MESSAGE_LIMIT, assert_same
from tests.freeing import is_freed

COLLECTIVES = {
    "all_reduce": ("mean",),
    "reduce": ("max",),
    "scan": (),
    "reduce_scatter": (),
    "broadcast": (),
    "scatter": (),
    "all_gather": (),
    "gather": (),
    "all_to_all": (),
    "permute": ([(0, 2), (2, 1)],),
    "shift": (2,),
    "halo": (2,),
}


@pytest.mark.parametrize("length", [5, LARGE])
def test_a_started_collective_gives_the_bits_of_the_blocking_one(make_device, length):
    def run():
        x = {"w": pdev.rng().normal(size=length)}
        calls = [(getattr(pdev, name), x, *args) for name, args in COLLECTIVES.items()]
        started = [pdev.start(*call) for call in calls]
        blocking = [call(*args) for call, *args in calls]
        assert_same([operation.wait() for operation in started], blocking)

    make_device(3).execute(run)


def test_calls_without_a_result_can_be_started(make_device):
    def run():
        started = pdev.start(pdev.barrier), pdev.start(pdev.assert_replicated, {"a": 1, "b": 2})
        return [operation.wait() for operation in started]

    assert make_device(2).collect(run) == [[None, None]] * 2


def test_a_route_and_its_way_back_can_be_started(make_device):
    def run(x):
        rows, back = pdev.start(pdev.route, x, x % 2).wait()
        return pdev.start(back, -rows if pdev.rank() else rows).wait().tolist()

    device = make_device(2)
    assert device.collect(run, device.split(np.arange(6))) == [[0, -1, 2], [-3, 4, -5]]


def test_a_partial_of_a_collective_can_be_started(make_device):
    largest = functools.partial(pdev.all_reduce, op="max")
    assert make_device(3).collect(lambda: pdev.start(largest, pdev.rank()).wait()) == [2] * 3


def test_help_shows_the_parameters_that_users_pass(backend):
    assert list(inspect.signature(pdev.shift).parameters) == ["x", "offset", "over", "label"]


def test_collectives_match_as_they_start_and_may_be_awaited_in_any_order(make_device):
    def run():
        started = [pdev.start(pdev.all_reduce, 10 * k + pdev.rank()) for k in range(4)]
        return {k: started[k].wait() for k in pdev.rng().permutation(4).tolist()}

    assert make_device(3).collect(run) == [{0: 3, 1: 33, 2: 63, 3: 93}] * 3


def test_a_started_collective_matches_a_blocking_one(make_device):
    def run():
        if pdev.rank():
            return pdev.all_reduce(1), pdev.all_reduce(10)
        first, second = pdev.start(pdev.all_reduce, 2), pdev.all_reduce(20)
        return first.wait(), second

    assert make_device(2).collect(run) == [(3, 30)] * 2


def test_groups_may_be_started_in_different_orders(make_device):
    def run():
        axes = ["dp", "tp"] if pdev.rank() in (0, 3) else ["tp", "dp"]  # blocking, a deadlock
        started = {axis: pdev.start(pdev.all_reduce, pdev.rank(), over=axis) for axis in axes}
        return started["dp"].wait(), started["tp"].wait()

    assert make_device({"dp": 2, "tp": 2}).collect(run) == [(2, 1), (4, 1), (2, 5), (4, 5)]


def test_a_collective_ends_while_a_member_waits_for_something_else(make_device):
    def run():
        summing = pdev.start(pdev.all_reduce, np.ones(LARGE))
        if pdev.rank():
            return pdev.send(summing.wait()[0], 0)
        return pdev.recv(1), summing.wait()[0]

    assert make_device(2).collect(run)[0] == (2, 2)


@pytest.mark.parametrize("length", [3, LARGE])
def test_out_holds_the_result_once_wait_returns(make_device, length):
    def run():
        x = np.full(length, pdev.rank() + 1.0)
        assert pdev.start(pdev.all_reduce, x, out=x).wait() is x
        return x.min(), x.max()

    assert make_device(3).collect(run) == [(6, 6)] * 3


def test_wait_gives_the_same_result_each_time(make_device):
    def run():
        pdev.send(np.ones(2), 1 - pdev.rank())
        started = pdev.start(pdev.all_gather, 1), pdev.start(pdev.recv, with_source=True)
        return [each.wait() is each.wait() and each.done() for each in started]

    assert make_device(2).collect(run) == [[True, True]] * 2


def test_a_loop_on_done_lets_the_others_run(make_device):
    def run():
        pdev.sleep(0.01 * pdev.rank())
        summing = pdev.start(pdev.all_reduce, 1)
        while not summing.done():
            pass
        return summing.wait()

    assert make_device(3).collect(run) == [3] * 3


def test_done_is_false_until_the_last_member_has_started(make_device):
    def run():
        if pdev.rank():
            pdev.recv(0)
            return pdev.barrier()
        waiting = pdev.start(pdev.barrier)
        before = waiting.done(), repr(waiting)
        pdev.send(None, 1)
        waiting.wait()
        return before, repr(waiting)

    assert make_device(2).collect(run)[0] == (
        (False, "<Operation barrier() on CPU:0, pending>"),
        "<Operation barrier() on CPU:0, done>",
    )


@pytest.mark.needs("real_time", "shared_memory")
def test_starting_does_no_arithmetic(make_device):
    def run():
        x = np.ones(3)
        summing = pdev.start(pdev.all_reduce, x, out=x)
        both_have_started.wait(10)
        before = x.copy()
        both_have_started.wait(10)
        return before[0], summing.wait()[0]

    both_have_started = threading.Barrier(2)
    assert make_device(2).collect(run) == [(1, 2)] * 2


# Messages


def test_receives_match_in_the_order_in_which_they_start(make_device):
    def run():
        if pdev.rank():
            pdev.barrier()
            return [pdev.send(word, 0) for word in "abc"]
        options = [{"tag": pdev.ANY_TAG}, {"source": 1}, {}]
        started = [pdev.start(pdev.recv, **each) for each in options]
        pdev.barrier()
        return [receiving.wait() for receiving in reversed(started)]

    assert make_device(2).collect(run)[0] == ["c", "b", "a"]


def test_a_started_send_never_blocks(make_device):
    def run():
        other = 1 - pdev.rank()
        sends = [pdev.start(pdev.send, number, other) for number in range(MESSAGE_LIMIT + 5)]
        assert not sends[-1].done()
        pdev.barrier()
        received = [pdev.recv(other) for _ in sends]
        return received, {sending.wait() for sending in sends}

    assert make_device(2).collect(run) == [(list(range(MESSAGE_LIMIT + 5)), {None})] * 2


def test_a_held_send_ends_once_it_fits_even_behind_a_larger_one(make_device):
    def run():
        if pdev.rank():
            return pdev.barrier(), pdev.recv(), pdev.barrier(), pdev.recv(), pdev.recv()
        sends = [pdev.start(pdev.send, Phantom(mib << 20, "u1"), 1) for mib in (60, 10, 70)]
        pdev.barrier()
        sends[1].wait()
        pdev.barrier()
        return [sending.wait() for sending in sends]

    assert make_device(2).collect(run)[0] == [None] * 3


def test_a_cancelled_receive_takes_nothing_and_needs_no_wait(make_device):
    def run():
        if pdev.rank():
            pdev.barrier()
            return pdev.send("kept", 0)
        forgotten, awaited = pdev.start(pdev.recv), pdev.start(pdev.recv)
        assert forgotten.cancel() and awaited.cancel() and awaited.cancel() and awaited.done()
        with pytest.raises(pdev.CancelledError, match=r"cancelled at test_operations\.py:\d+"):
            awaited.wait()
        pdev.barrier()
        return pdev.recv()

    assert make_device(2).collect(run)[0] == "kept"


def test_only_a_receive_that_has_not_matched_can_be_cancelled(make_device):
    def run():
        receiving = pdev.start(pdev.recv)
        started = receiving, pdev.start(pdev.send, 7, pdev.rank()), pdev.start(pdev.all_reduce, 1)
        return [each.cancel() for each in started], [each.wait() for each in started]

    assert make_device(2).collect(run) == [([False] * 3, [7, None, 2])] * 2


def test_a_receive_whose_sender_has_returned_can_still_be_cancelled(make_device):
    def run():
        receiving = pdev.start(pdev.recv, 1) if pdev.rank() == 0 else None
        pdev.sleep(0.01 if receiving else 0)
        return receiving and (receiving.done(), receiving.cancel())

    assert make_device(2).collect(run)[0] == (False, True)


def test_wait_any_gives_one_that_is_done_while_others_cannot_end(make_device):
    def run():
        if pdev.rank():
            pdev.recv(0)
            return pdev.send(pdev.rank(), 0)
        receives = [pdev.start(pdev.recv, source) for source in (1, 2, 3)]
        found = []
        for source in 2, 3, 1:
            pdev.send(None, source)
            found.append(receives.pop(pdev.wait_any(receives)).wait())
        return found

    assert make_device(4).collect(run)[0] == [2, 3, 1]


def test_wait_any_goes_on_while_one_of_its_operations_can_end(make_device):
    def run():
        if pdev.rank():
            return pdev.rank() == 2 and (pdev.sleep(0.01), pdev.all_reduce(1, over=[0, 2]))
        started = pdev.start(pdev.recv, 1), pdev.start(pdev.all_reduce, 1, over=[0, 2])
        return pdev.wait_any(started), started[0].cancel(), started[1].wait()

    assert make_device(3).collect(run)[0] == (1, True, 2)


def test_probe_describes_what_recv_would_take_and_leaves_it(make_device):
    def run():
        if pdev.rank() == 2:
            pdev.send({"a": np.zeros(5), "b": np.zeros(2, "u1")}, 1, tag="work", over=[2, 0])
            pdev.send(None, 0, tag=7)
        if pdev.rank() == 0:
            late, first = pdev.probe(2, tag=7), pdev.probe(tag=pdev.ANY_TAG, over=[2, 0])
            assert pdev.probe(1, tag=pdev.ANY_TAG, block=False) is None
            assert pdev.probe(block=False) is None
            assert pdev.probe(tag=7, block=False) == late
            taken = [pdev.recv(tag=pdev.ANY_TAG) for _ in range(2)]
            return first, (late.source, late.tag, late.nbytes), list(taken[0]), taken[1]
        return None

    assert make_device(3).collect(run)[0] == ((0, "work", 42), (2, 7, 0), ["a", "b"], None)


def test_probe_does_not_see_a_message_that_a_started_receive_has_taken(make_device):
    def run():
        receiving = pdev.start(pdev.recv)
        pdev.send(1, 0)
        return pdev.probe(block=False), receiving.wait()

    assert make_device(1).collect(run) == [(None, 1)]


def test_a_loop_on_probe_lets_the_sender_run(make_device):
    def run():
        if pdev.rank():
            pdev.sleep(0.01)
            return pdev.send("late", 0)
        while pdev.probe(block=False) is None:
            pass
        return pdev.recv()

    assert make_device(2).collect(run)[0] == "late"


# Memory


@pytest.mark.parametrize("length", [3, LARGE])
def test_a_finished_operation_holds_no_data_once_it_is_dropped(make_device, no_collector, length):
    def run():
        x = np.ones(length)
        started = [
            pdev.start(pdev.all_reduce, x),
            pdev.start(pdev.recv),
            pdev.start(pdev.send, x, 1 - pdev.rank()),
        ]
        data = [x, *(operation.wait() for operation in started)][:-1]
        references = list(map(weakref.ref, data))
        del x, data, started
        pdev.barrier()  # the other has dropped its own
        return [is_freed(reference) for reference in references]

    assert make_device(2).collect(run) == [[True] * 3] * 2
