"""`send` and `recv`."""

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import LARGE, MESSAGE_LIMIT, assert_same


def test_a_message_is_any_tree_of_arrays_and_scalars(make_device):
    def run(value):
        return pdev.send(value, 1) if pdev.rank() == 0 else pdev.recv(0)

    device = make_device(2)
    grid = np.arange(6).reshape(2, 3)
    for value in [None, 2**70, "text", np.float32(1), np.zeros((0, 2)), {"z": [grid.T], "a": 1.5}]:
        assert_same(device.collect(run, value), [None, value])


@pytest.mark.parametrize("length", [3, LARGE])
def test_a_message_is_a_read_only_copy(make_device, length):
    def run():
        if pdev.rank() == 0:
            x = np.ones(length)
            pdev.send(x, 1)
            x[:] = 0
            return pdev.barrier()
        received = pdev.recv(0)
        pdev.barrier()
        return received.sum(), received.flags.writeable

    assert make_device(2).collect(run)[1] == (length, False)


def test_messages_from_each_sender_arrive_in_order(make_device):
    def run():
        if pdev.rank():
            return [pdev.send(number, 0) for number in range(50)]
        return [pdev.recv(with_source=True) for _ in range(100)]

    received = make_device(3).collect(run)[0]
    for sender in (1, 2):
        assert [number for source, number in received if source == sender] == list(range(50))


def test_a_receiver_picks_by_source_and_tag(make_device):
    def run():
        if pdev.rank():
            return [pdev.send(f"{tag} from {pdev.rank()}", 0, tag=tag) for tag in (0, 7, "loss")]
        return [pdev.recv(source, tag=tag) for tag in ("loss", 0, 7) for source in (2, 1)]

    expected = [f"{tag} from {source}" for tag in ("loss", 0, 7) for source in (2, 1)]
    assert make_device(3).collect(run)[0] == expected


def test_sources_and_destinations_count_within_the_group(make_device):
    def run():
        if pdev.rank("dp") == 1:
            return pdev.send(pdev.rank(), 0, over="dp")
        return pdev.recv(with_source=True, over="dp")

    assert make_device({"dp": 2, "tp": 2}).collect(run) == [(1, 2), (1, 3), None, None]


def test_a_device_may_send_to_itself(make_device):
    assert make_device(1).collect(lambda: pdev.send(5, 0) or pdev.recv(0)) == [5]


@pytest.mark.parametrize("nbytes", [1, 16 << 20])
def test_sends_are_buffered_up_to_the_limit_and_then_wait(make_device, nbytes):
    count = min(MESSAGE_LIMIT, (64 << 20) // nbytes)

    def run(extra, receiver_waits):
        sizes = [nbytes] * count + [1] * extra
        if pdev.rank() == 0:
            for size in sizes:
                pdev.send(np.zeros(size, np.uint8), 1)
        if receiver_waits:
            pdev.barrier()
        return sum(len(pdev.recv(0)) for _ in sizes) if pdev.rank() == 1 else None

    device = make_device(2)
    assert device.collect(run, 0, True)[1] == count * nbytes
    with pytest.raises(pdev.DeadlockError, match="send"):
        device.collect(run, 1, True)
    assert device.collect(run, 5, False)[1] == count * nbytes + 5
