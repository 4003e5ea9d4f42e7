"""Ranks match their calls among themselves, and the host hears only of those that get nowhere."""

import contextlib
import os
import signal
import threading
import time
import weakref
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.mpi.host.job import Conversation
from parallel_device.mpi.peers import links, network
from parallel_device.mpi.peers.messages import Messages
from parallel_device.mpi.wire.channel import Channel
from parallel_device.rules import memory
from parallel_device.runtime.step import this_thread
from tests.contract.arrays import assert_same
from tests.mpi.recycled import RecycledMpiDevice

LARGE = 20_000  # elements, which travel apart from the headers
MESH = {"dp": 2, "tp": 2}


@pytest.fixture
def device():
    with RecycledMpiDevice(2) as device:
        yield device
        assert device.collect(lambda: pdev.all_reduce(np.ones(LARGE)).sum()) == [2 * LARGE] * 2


@contextlib.contextmanager
def hosts_messages(on_message=lambda kind: None):
    """Count what the host sends and hears, by kind."""

    def send(channel, kind, *content, real=Channel.send):
        counts[kind] += 1
        real(channel, kind, *content)

    def hear(conversation, real=Conversation.hear):
        message = real(conversation)
        counts[message[0]] += 1
        on_message(message[0])
        return message

    counts = Counter()
    with mock.patch.object(Channel, "send", send), mock.patch.object(Conversation, "hear", hear):
        yield counts


def the_progress():
    """On a worker."""
    return this_thread.member.step.open_matcher().progress


def the_network():
    return the_progress().network


@contextlib.contextmanager
def slow_link(seconds):
    """On a worker: what it sends in the block seems to leave at once, and arrives so much later."""

    class Slow:
        def Improbe(self, **options):
            return real.Improbe(**options)

        def Isend(self, *packet):
            threading.Timer(seconds, real.Send, packet).start()
            return mock.Mock()

    real = the_network()._packets
    with mock.patch.object(the_network(), "_packets", Slow()):
        yield


def test_the_host_hears_only_of_the_start_and_the_end_of_a_step():
    def step():
        for number in range(200):
            x = np.ones(LARGE if number % 10 else 1)
            summing = pdev.start(pdev.all_reduce, x, over="dp")
            pdev.send(x, 1 - pdev.rank("tp"), over="tp")
            pdev.recv(pdev.probe().source), pdev.barrier(), summing.wait()

    with RecycledMpiDevice(MESH) as device, hosts_messages() as counts:
        began = time.monotonic()
        device.execute(step)
        seconds = time.monotonic() - began
    # A busy machine may hold a rank up, but it then reports at most ten times in the first second.
    assert counts.pop("waiting", 0) <= 4 * (10 + 4 * seconds)
    assert counts == {"run": 4, "done": 4}


def test_a_rank_that_waits_long_reports_once_and_is_no_deadlock(device, fifo):
    def step():
        if pdev.rank():
            fifo.read_text()
        return pdev.all_reduce(1)

    with hosts_messages(lambda kind: kind == "waiting" and fifo.write_text("")) as counts:
        assert device.collect(step) == [2, 2]
    assert counts["waiting"] == 1


def test_a_message_on_its_way_is_no_deadlock(device):
    """Both ranks report that they are blocked, while a slow link holds back what would free one."""

    def step():
        if pdev.rank():
            return pdev.send(pdev.recv(0), 0)
        with slow_link(0.4):
            pdev.send("late", 1)
        return pdev.recv(1)

    with hosts_messages() as counts:
        assert device.collect(step) == ["late", None]
    assert counts["waiting"] >= 2


def test_a_message_of_a_rank_that_has_returned_is_waited_for(device):
    def step():
        if pdev.rank():
            return pdev.recv(0)
        with slow_link(0.2):
            return pdev.send("late", 1)

    assert device.collect(step) == [None, "late"]


def test_a_stopped_process_is_no_deadlock(device):
    def step():
        if pdev.rank():
            return pdev.send(pdev.recv(0), 0)
        pdev.sleep(0.1)  # so that the other has reported its wait
        os.kill(pids[1], signal.SIGSTOP)
        threading.Timer(0.3, os.kill, (pids[1], signal.SIGCONT)).start()
        pdev.send("back", 1)
        return pdev.recv(1)

    pids = device.collect(os.getpid)
    assert device.collect(step) == ["back", None]


def test_a_hopeless_wait_is_found_while_other_ranks_keep_talking():
    def step():
        if pdev.rank() == 1:
            pdev.recv(0)
        while pdev.rank() > 1:
            pdev.all_reduce(1, over=[2, 3])
            pdev.send(1, 1, tag="noise") if pdev.rank() == 2 else pdev.sleep(0.001)

    with RecycledMpiDevice(4) as device, pytest.raises(pdev.DeadlockError, match="CPU:0 has ret"):
        device.execute(step)


def test_a_message_to_a_rank_that_has_returned_is_found_while_its_sender_goes_on(device):
    def step():
        if pdev.rank() == 0:
            pdev.sleep(0.05)
            pdev.send(np.ones(LARGE), 1)
            pdev.sleep(3600)

    with pytest.raises(pdev.MismatchError, match=r"CPU:1 returned and left a message unread"):
        device.execute(step)


def test_a_wait_for_oneself_is_found_while_the_others_run(device):
    with pytest.raises(pdev.DeadlockError):
        device.execute(lambda: pdev.sleep(3600) if pdev.rank() else pdev.recv(0), timeout=20)


def test_receipts_do_not_pile_up_at_a_rank_that_only_sends():
    def relay():
        value = pdev.recv(pdev.rank() - 1) if pdev.rank() else 7
        return pdev.send(value, pdev.rank() + 1) if pdev.rank() < 2 else value

    with RecycledMpiDevice(3) as device:
        assert {device.collect(relay, timeout=20)[2] for _ in range(150)} == {7}


@pytest.mark.parametrize("idle", ["has made no call", "has returned"])
def test_packets_for_an_idle_rank_do_not_hold_up_those_for_others(fifo, idle):
    """MPICH has some 64 buffers for each sender, and only a recipient that polls frees one."""

    def before_its_first_call():
        if pdev.rank() == 0:
            return [pdev.send(1, to) for to in [1] * 300 + [2]]
        if pdev.rank() == 1:
            fifo.read_text()
            return sum(pdev.recv(0) for _ in range(300))
        return fifo.write_text(str(pdev.recv(0)))

    def after_it_has_returned():
        if pdev.rank() == 0:
            for _ in range(300):
                pdev.send("long enough for a receipt of its own" * 1000, 1)
            return pdev.send(0, 1, tag="end")
        if pdev.rank() == 1:
            pdev.recv(0, tag="end")
            fifo.read_text()
            return pdev.send(len([pdev.recv(0) for _ in range(300)]), 2)
        return pdev.recv(1)

    def release(kind):
        if idle == "has returned" and kind == "done" and counts["done"] == 1:
            fifo.write_text("")

    step = after_it_has_returned if idle == "has returned" else before_its_first_call
    with RecycledMpiDevice(3) as device, hosts_messages(release) as counts:
        assert 300 in device.collect(step, timeout=20)


def test_a_look_at_the_network_takes_in_all_that_has_come(device, fifo):
    def step():
        pdev.barrier()
        if pdev.rank() == 0:
            fifo.read_text()
            for _ in range(20):
                pdev.send(1, 1)
            return fifo.with_name("sent").write_text("")
        with the_progress() as found:  # so that no other thread polls
            before = found.received[0]
            fifo.write_text("")
            fifo.with_name("sent").read_text()
            found.drain()
            taken = found.received[0] - before
        return taken, sum(pdev.recv(0) for _ in range(20))

    os.mkfifo(fifo.with_name("sent"))
    assert device.collect(step, timeout=20)[1] == (20, 20)


def test_a_report_reads_unread_messages_only_while_the_device_cannot_open_them(device, fifo):
    def step():
        def explain(messages, rank):
            if not held:
                fifo.write_text("")
            held.append(progress._lock.locked())

        if pdev.rank() == 0:
            fifo.read_text()
            return pdev.send(1, 1)
        held, progress = [], the_progress()
        with mock.patch.object(Messages, "explain_unfit", explain):
            return pdev.recv(0), held[0]

    assert device.collect(step, timeout=20)[1] == (1, True)


def test_a_started_call_writes_to_its_buffer_only_in_its_wait(device):
    """After a failure, its transfer may go on into the next step."""

    def step():
        out = np.zeros(LARGE)
        summing = pdev.start(pdev.all_reduce, np.ones(LARGE), out=out)
        pdev.wait_any([summing])
        untouched = not out.any()
        return untouched, summing.wait() is out, out.min()

    assert device.collect(step) == [(True, True, 2)] * 2


@pytest.mark.parametrize("call", ["all_reduce", "message"])
def test_a_started_call_advances_while_its_device_is_elsewhere(device, fifo, call):
    def step():
        x = np.ones(50 * LARGE)
        if pdev.rank():
            pdev.all_reduce(x) if call == "all_reduce" else pdev.recv(0)
            return fifo.write_text("done")
        started = (
            pdev.start(pdev.all_reduce, x) if call == "all_reduce" else pdev.start(pdev.send, x, 1)
        )
        heard = fifo.read_text()
        started.wait()
        return heard

    assert device.collect(step, timeout=20)[0] == "done"


@pytest.mark.parametrize("over", [None, "dp", ("dp", "tp"), [3, 2, 1, 0]], ids=str)
def test_groups_of_the_mesh_use_mpis_own_collectives(over):
    def step():
        used, real = Counter(), links.CollectiveLink.__init__

        class Counted:
            def __init__(self, communicator):
                self.communicator = communicator

            def __getattr__(self, name):
                used[name] += 1
                return getattr(self.communicator, name)

        def spy(link, *args):
            real(link, *args)
            link._communicator = Counted(link._communicator)

        with mock.patch.object(links.CollectiveLink, "__init__", spy):
            for call in (
                pdev.all_reduce,
                pdev.all_gather,
                pdev.all_to_all,
                pdev.broadcast,
                pdev.reduce_scatter,
            ):
                call(np.ones(LARGE), over=over)
        return used

    with RecycledMpiDevice(MESH) as device:
        for used in device.collect(step):
            calls = {"Ialltoallv": 3, "Iallgatherv": 2, "Ibcast": 1}
            assert used == ({} if isinstance(over, list) else calls)


def test_arrays_too_large_for_one_mpi_call_give_the_same_bits(device):
    def step(limit=contextlib.nullcontext):
        x = pdev.rng().normal(size=LARGE + 1)
        tree = [x[: 100 + k] for k in range(200)]  # its packets are long
        with limit():
            pdev.send([x, tree], 1 - pdev.rank()), pdev.send("after", 1 - pdev.rank())
            calls = pdev.all_reduce, pdev.scan, pdev.all_gather, pdev.all_to_all, pdev.broadcast
            return pdev.recv(), pdev.recv(), [call([x, tree]) for call in calls]

    @contextlib.contextmanager
    def lower_limits():
        with (
            mock.patch.object(network, "BLOCK_BYTES", 9999),
            mock.patch.object(links, "MOST_BYTES", 9999),
        ):
            yield
            pdev.barrier()

    with pdev.ParallelDevice(2, seed=0) as threads, RecycledMpiDevice(2, seed=0) as ranks:
        assert_same(ranks.collect(step, lower_limits), threads.collect(step))


def test_large_replicas_that_differ_are_named_as_on_threads():
    def step(wrong):
        x = np.zeros(LARGE)
        x[7] = np.nan
        x[1234] = wrong * (pdev.rank() == 2)
        return pdev.assert_replicated({"x": x})

    with RecycledMpiDevice(3) as device:
        assert device.collect(step, 0) == [None] * 3
        with pytest.raises(pdev.MismatchError, match=r'element \[1234\].*x\["x"\](?s:.*)CPU:2 +5'):
            device.execute(step, 5)


def test_reused_memory_spoils_no_result_that_is_still_held(device):
    def step():
        with mock.patch.object(memory, "_LEAST_BYTES", 1):
            kept = [pdev.all_gather(np.full(LARGE, k))[::LARGE] for k in range(3)]
            places = {pdev.all_gather(np.full(LARGE, 9)).ctypes.data for _ in range(5)}
        return [each.tolist() for each in kept], len(places), kept[0].flags.writeable

    assert device.collect(step) == [([[0, 0], [1, 1], [2, 2]], 1, False)] * 2


@pytest.mark.parametrize(
    "call",
    [pdev.all_gather, lambda x: pdev.recv(0) if pdev.rank() else pdev.send(x, 1)],
    ids=["a collective", "a message"],
)
def test_a_wait_that_was_reported_keeps_no_result_alive(device, fifo, call):
    def step():
        if pdev.rank() == 0:
            fifo.read_text()
            return call(np.ones(LARGE))
        result = weakref.ref(call(np.ones(LARGE)))
        with the_progress():  # so whichever thread brought the result has left
            return result() is None

    def release(kind):
        if kind == "waiting" and counts["waiting"] == 1:
            fifo.write_text("")

    with hosts_messages(release) as counts:
        assert device.collect(step, timeout=20)[1] is True


def test_a_rank_that_is_cancelled_may_change_its_array_while_a_late_one_reads_it(device, fifo):
    def step():
        x = np.ones(LARGE)
        if pdev.rank() == 0:
            pdev.start(pdev.all_reduce, x, out=x)
            # This fails the step here, but the host is not told until the function returns.
            with mock.patch.object(Channel, "send"), contextlib.suppress(pdev.InvalidArgumentError):
                pdev.barrier(over="nowhere")
            x[:] = 100
            fifo.write_text("")
            fifo.with_name("back").read_text()
            return
        fifo.read_text()
        total = pdev.all_reduce(x)
        fifo.with_name("back").write_text("")
        fifo.with_name("total").write_text(f"{total.min()} {total.max()}")

    os.mkfifo(fifo.with_name("back"))
    with pytest.raises(pdev.InvalidArgumentError):
        device.execute(step, timeout=20)
    assert fifo.with_name("total").read_text() == "2.0 2.0"


def test_failed_steps_leave_nothing_in_the_network(device):
    def fail(number):
        x = np.full(LARGE, number)
        pdev.send(x, 1 - pdev.rank()), pdev.send(number, 1 - pdev.rank())
        for _ in range(1 + pdev.rank()):
            pdev.start(pdev.all_reduce, x)
        raise KeyError

    def leftovers():
        pdev.send(np.ones(LARGE), 1 - pdev.rank())
        received = pdev.recv().min()
        pdev.barrier()
        found = the_network()
        return received, found._early, found.messages.Iprobe(), found.unsettled

    for number in range(50):
        with pytest.raises(KeyError):
            device.execute(fail, -number)
    assert device.collect(leftovers) == [(1, [], False, 0)] * 2


def test_a_rank_keeps_no_spare_memory_between_steps():
    def step():
        before = len(memory._blocks)
        pdev.all_reduce(np.ones(1 << 20))
        return before, len(memory._blocks) > 0

    with RecycledMpiDevice(2) as device:
        assert device.collect(step) == device.collect(step) == [(0, True)] * 2
