"""Started operations that go wrong. Each error shows the user's line, and the device lives on."""

import copy
import re
import sys
import threading
import traceback

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import LARGE, MESSAGE_LIMIT, assert_mentions


@pytest.fixture
def device(make_device):
    device = make_device(2)
    yield device
    assert device.collect(lambda: pdev.start(pdev.all_reduce, 1).wait()) == [2, 2]


def next_line():
    return f"test_operation_failures.py:{sys._getframe(1).f_lineno + 1}"


def line_in(function, offset):
    return f"test_operation_failures.py:{function.__code__.co_firstlineno + offset}"


def told(error):
    return "\n".join([str(error), *error.__notes__])


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        (np.sum, "sum"),
        (lambda x: pdev.all_reduce(x), "<lambda>"),
        (pdev.probe, "probe"),
        ([], "[]"),
    ],
)
def test_only_a_library_call_can_be_started(device, call, shown):
    with pytest.raises(pdev.InvalidArgumentError) as caught:
        line = next_line()
        device.execute(lambda: pdev.start(call, 1))
    assert_mentions(told(caught.value), shown, "pdev.start(pdev.all_reduce, x)", line)


def test_arguments_are_checked_at_the_start(device):
    def run():
        with pytest.raises(pdev.InvalidArgumentError, match="root"):
            pdev.start(pdev.broadcast, 1, root=2)

    with pytest.raises(pdev.InvalidArgumentError, match="root"):  # caught, and yet it counts
        device.execute(run)


@pytest.mark.parametrize(
    "call", [lambda: pdev.start(pdev.barrier), lambda: pdev.wait_any([]), pdev.probe]
)
def test_they_work_only_in_device_code(backend, call):
    with pytest.raises(pdev.FailedPreconditionError, match="only in device code"):
        call()


@pytest.mark.parametrize(
    ("operations", "complaint"),
    [([], "at least one Operation"), (iter([]), "must be a list"), ([3], "operations[0] is 3")],
)
def test_wait_any_needs_operations(device, operations, complaint):
    with pytest.raises(pdev.InvalidArgumentError) as caught:
        line = next_line()
        device.execute(lambda: pdev.wait_any(operations))
    assert_mentions(told(caught.value), complaint, line)


def test_any_tag_is_no_tag_to_send_with(device):
    with pytest.raises(pdev.InvalidArgumentError, match="ANY_TAG is for recv and probe"):
        device.execute(lambda: pdev.send(1, 0, tag=pdev.ANY_TAG))


USES = {
    "wait": pdev.Operation.wait,
    "done": pdev.Operation.done,
    "cancel": pdev.Operation.cancel,
    "wait_any": lambda operation: pdev.wait_any([operation]),
}


@pytest.mark.needs("shared_memory")
@pytest.mark.parametrize("use", USES)
def test_an_operation_belongs_to_its_device(device, use):
    def run():
        lines[0] = next_line()
        started[pdev.rank()] = pdev.start(pdev.all_reduce, 1)
        pdev.barrier()
        USES[use](started[0])
        started[0].wait()

    started, lines = {}, {}
    with pytest.raises(pdev.FailedPreconditionError) as caught:
        device.execute(run)
    assert_mentions(caught.value, f"{use} was called on CPU:1", "belongs to CPU:0", lines[0])


@pytest.mark.needs("shared_memory")
@pytest.mark.parametrize("use", USES)
def test_an_operation_belongs_to_its_step(device, use):
    def first():
        kept[pdev.rank()] = pdev.start(pdev.all_reduce, 1)
        kept[pdev.rank()].wait()

    kept = {}
    device.execute(first)
    with pytest.raises(pdev.FailedPreconditionError, match=r"in step 1, but .* in step 0"):
        device.execute(lambda: USES[use](kept[pdev.rank()]))
    with pytest.raises(pdev.FailedPreconditionError, match="device code"):
        USES[use](kept[0])


def test_an_operation_is_neither_made_nor_copied_by_hand(device):
    with pytest.raises(TypeError, match=r"pdev\.start"):
        pdev.Operation()
    with pytest.raises(TypeError, match="result of its wait"):
        device.execute(lambda: copy.copy(pdev.start(pdev.barrier)))
    with pytest.raises(TypeError, match="result of its wait"):
        device.execute(lambda: np.asarray(pdev.start(pdev.barrier)))


@pytest.mark.parametrize("step", ["execute", "collect"])
@pytest.mark.parametrize(
    "call", [(pdev.all_reduce, 1), (pdev.recv,), (pdev.send, 1, 0)], ids=lambda c: c[0].__name__
)
def test_a_forgotten_operation_shows_the_line_that_started_it(device, step, call):
    def run():
        if pdev.rank() == 0:
            return pdev.start(*call)
        return None

    lines = [line_in(run, 2)]
    with pytest.raises(pdev.MismatchError) as caught:
        getattr(device, step)(run)
    assert_mentions(caught.value, "CPU:0 returned without waiting", call[0].__name__, *lines)


def test_done_is_no_wait(device):
    def run():
        summing = pdev.start(pdev.all_reduce, 1)
        pdev.wait_any([summing])
        assert summing.done()

    with pytest.raises(pdev.MismatchError, match=r"even after done\(\) or wait_any"):
        device.execute(run)


def test_many_forgotten_operations_fit_a_screen(device):
    with pytest.raises(pdev.MismatchError, match="1000 operations") as caught:
        device.execute(lambda: [pdev.start(pdev.recv, tag=tag) for tag in range(1000)] and None)
    assert len(told(caught.value).splitlines()) < 30


@pytest.mark.needs("shared_memory")
@pytest.mark.slow
def test_open_operations_have_a_limit(make_device):
    def run():
        for count[0] in range(200_000):
            pdev.start(pdev.barrier)

    count = [0]
    with pytest.raises(pdev.FailedPreconditionError, match="100,000 open operations"):
        make_device(1).execute(run)
    assert count == [100_000]


def test_a_mismatch_shows_where_it_started_and_where_it_was_awaited(device):
    def run():
        summing = pdev.start(pdev.all_reduce, np.ones(1 + pdev.rank()))
        for _ in range(2):
            with pytest.raises(pdev.MismatchError):
                summing.wait()
        summing.wait()

    started = line_in(run, 1)
    with pytest.raises(pdev.MismatchError, match="disagree on the shape") as caught:
        device.execute(run)
    assert_mentions(caught.value, started)
    assert re.search(rf"Started at {started} in run, and awaited at \S+:\d+", told(caught.value))
    assert traceback.extract_tb(caught.value.__traceback__)[0].filename == __file__


def test_collectives_that_start_in_different_orders_disagree(device):
    def run():
        calls = [pdev.all_reduce, pdev.all_gather][:: -1 if pdev.rank() else 1]
        return [operation.wait() for operation in [pdev.start(call, 1) for call in calls]]

    with pytest.raises(pdev.MismatchError, match="disagree on the call"):
        device.execute(run)


@pytest.mark.parametrize("awaited", [False, True])
def test_a_mismatch_that_nobody_has_waited_for_explains_a_later_deadlock(device, awaited):
    def run():
        started = pdev.start(pdev.all_gather if pdev.rank() else pdev.all_reduce, 1)
        if awaited:
            pdev.wait_any([started])
        pdev.recv()

    with pytest.raises(pdev.MismatchError, match="disagree on the call"):
        device.execute(run)


def test_a_deadlock_shows_both_lines(device):
    def run():
        receiving = pdev.start(pdev.recv, 1 - pdev.rank())
        receiving.wait()

    lines = line_in(run, 1), line_in(run, 2)
    with pytest.raises(pdev.DeadlockError) as caught:
        device.execute(run)
    assert_mentions(caught.value, "waits for CPU:1 in recv", f"started at {lines[0]}", lines[1])


def test_a_deadlock_in_wait_any_names_all_that_it_waits_for(device):
    def run():
        pdev.wait_any([pdev.start(pdev.recv, tag=tag) for tag in ("a", "b")])

    with pytest.raises(pdev.DeadlockError, match=r"recv\(tag='a'\) or recv\(tag='b'\)"):
        device.execute(run)


@pytest.mark.parametrize("call", [pdev.recv, pdev.probe])
def test_a_deadlock_shows_the_messages_that_did_not_fit(device, call):
    with pytest.raises(pdev.DeadlockError, match=r"do not fit(?s:.*)send\(to=0, tag='job'\)"):
        device.execute(lambda: (pdev.send(1, 1 - pdev.rank(), tag="job"), call()))


def test_a_probe_for_nothing_is_a_deadlock(device):
    with pytest.raises(pdev.DeadlockError, match=r"CPU:1 has returned(?s:.*) in probe"):
        device.execute(lambda: pdev.rank() or pdev.probe(1))


def test_a_loop_on_done_ends_when_a_member_has_returned(device):
    def run():
        if pdev.rank() == 0:
            summing = pdev.start(pdev.all_reduce, 1)
            while not summing.done():
                pass
            summing.wait()

    with pytest.raises(pdev.DeadlockError, match="CPU:1 has returned"):
        device.execute(run)


def test_wait_any_agrees_with_done_on_a_collective_that_can_never_end(make_device):
    def run():
        if pdev.rank():
            return pdev.rank() == 1 or pdev.sleep(3600)
        started = pdev.start(pdev.recv, 2), pdev.start(pdev.barrier, over=[0, 1])
        while not started[1].done():
            pass
        raise KeyError(pdev.wait_any(started))

    with pytest.raises(KeyError, match="1"):
        make_device(3).execute(run)


def test_the_deadlock_of_blocking_sends_names_the_limit_and_start(device):
    with pytest.raises(pdev.DeadlockError) as caught:
        device.execute(lambda: [pdev.send(0, 1 - pdev.rank()) for _ in range(MESSAGE_LIMIT + 1)])
    assert_mentions(caught.value, "64 MiB", "10,000 messages", "pdev.start(pdev.send")


WAITS = {
    "wait": pdev.Operation.wait,
    "wait_any": lambda operation: pdev.wait_any([operation]),
    "done": lambda operation: list(iter(operation.done, True)),
    "probe": lambda _: pdev.probe(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_siblings_error_ends_every_kind_of_wait(device, wait):
    def run():
        receiving = pdev.start(pdev.recv)
        pdev.barrier()
        return WAITS[wait](receiving) if pdev.rank() else 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        device.execute(run)
    assert [outcome.state for outcome in pdev.outcomes(caught.value)] == ["failed", "cancelled"]


def test_a_timeout_ends_a_loop_on_done(device):
    with pytest.raises(pdev.DeadlineExceededError):
        device.execute(lambda: WAITS["done"](pdev.start(pdev.recv)), timeout=0.05)


@pytest.mark.needs("real_time", "shared_memory")
def test_nobody_uses_a_lent_buffer_after_a_failed_step(make_device, eager_switching):
    def run(buffers):
        x = buffers[pdev.rank()]
        summing = pdev.start(pdev.all_reduce, x, out=x)
        all_have_started.wait(10)
        return summing.wait() if pdev.rank() else 1 / 0

    device, all_have_started = make_device(3), threading.Barrier(3)
    for _ in range(10):
        buffers = [np.ones(LARGE) for _ in range(3)]
        with pytest.raises(ZeroDivisionError):
            device.execute(lambda buffers=buffers: run(buffers))
        at_the_end = [x.copy() for x in buffers]
        device.execute(pdev.barrier)
        assert all(map(np.array_equal, buffers, at_the_end))


def test_a_chunk_of_map_cannot_start_a_collective(device):
    with pytest.raises(pdev.FailedPreconditionError, match="all_reduce cannot be called inside"):
        device.map(lambda x: pdev.start(pdev.all_reduce, x).wait(), np.ones(4))
