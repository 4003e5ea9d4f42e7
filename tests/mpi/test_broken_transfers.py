"""MPI cannot cancel a transfer, so one that fails once it has been agreed ends the job."""

import contextlib
import ctypes
import os
import resource
import signal
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.mpi import MpiDevice
from parallel_device.mpi.host import proxy
from parallel_device.mpi.wire.channel import Channel
from parallel_device.mpi.wire.pieces import Piece
from parallel_device.mpi.worker import relay, transfers
from tests.mpi.ranks import assert_gone, footprint

LARGE = 10_000  # elements, which go through MPI
HUGE = 20_000_000  # and for which `limit_memory` leaves no room


@pytest.fixture
def device():
    """After the test its job must have ended, with no help from `close`."""
    with MpiDevice(2, grace=1) as device:
        left = device.collect(footprint)
        yield device
        assert not device.is_alive()
        assert_gone(left)
        with pytest.raises(pdev.UnavailableError, match=r"device\.restart"):
            device.execute(int)


def limit_memory():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (used + (30 << 20), hard))


CALLS = {
    "all_reduce": lambda x: pdev.all_reduce(x),
    "with a receive posted": lambda x: pdev.broadcast([np.ones(LARGE), x], root=0),
    "recv": lambda x: pdev.recv(0) if pdev.rank() else pdev.send(x, 1),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS.keys())
def test_a_rank_that_runs_out_of_memory_gives_its_own_error(device, call):
    def step():
        x = np.zeros(HUGE)
        if pdev.rank() == 1:
            limit_memory()
        with contextlib.suppress(MemoryError):
            call(x)

    with pytest.raises(MemoryError) as caught:
        device.execute(step, timeout=20)
    notes = "\n".join(caught.value.__notes__)
    assert "workers are gone" in notes
    assert "device.restart()" in notes
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert [f.name for f in frames if f.filename == __file__][1:] == ["step", "<lambda>"]
    assert not [f for f in frames if f.filename == threading.__file__]


def test_a_restart_brings_the_device_back():
    def step():
        transfers.Exchange.finish = lambda _: 1 / 0
        pdev.all_reduce(np.ones(LARGE))

    with MpiDevice(2) as device:
        with pytest.raises(ZeroDivisionError):
            device.execute(step, timeout=20)
        assert not device.is_alive()
        device.restart()
        assert device.collect(lambda: pdev.all_reduce(np.ones(LARGE)).sum()) == [2 * LARGE] * 2


def test_a_sender_that_fails_in_the_background_is_named(device):
    def step():
        if pdev.rank() == 0:
            return pdev.recv(1)
        transfers.Exchange.send = lambda *_: np.empty(1 << 60, np.uint8)
        return pdev.send(np.ones(LARGE), 0)

    with pytest.raises(pdev.UnavailableError, match=r"task:1 failed with .*MemoryError"):
        device.execute(step, timeout=20)


def test_an_exception_that_is_thrown_into_the_wait_for_the_agreement_counts(device):
    def send_and_be_interrupted(self, kind, *content, send=Channel.send):
        send(self, kind, *content)
        if kind == "meet":
            thread = ctypes.c_ulong(threading.get_ident())
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(TimeoutError))

    def step():
        if pdev.rank() == 1:
            Channel.send = send_and_be_interrupted
        pdev.all_reduce(np.ones(LARGE))

    with pytest.raises(TimeoutError) as caught:
        device.execute(step, timeout=20)
    assert "workers are gone" in caught.value.__notes__[0]


def test_a_signal_to_a_worker_in_a_transfer_loses_it(device):
    def interrupt(_):
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()

    def step():
        if pdev.rank() == 1:
            transfers.Exchange.finish = interrupt
        pdev.all_reduce(np.ones(LARGE))

    with pytest.raises(pdev.UnavailableError, match="has ended"):
        device.execute(step, timeout=20)


def test_a_host_that_cannot_pass_the_agreement_on_ends_the_job(device, monkeypatch):
    def pack(value, *args, real=proxy.pack, **options):
        if type(value) is Piece and pdev.rank() == 1:
            raise MemoryError
        return real(value, *args, **options)

    monkeypatch.setattr(proxy, "pack", pack)
    with pytest.raises(pdev.UnavailableError, match=r"task:1 could not be answered \(MemoryError"):
        device.execute(lambda: pdev.all_gather(np.ones(LARGE)), timeout=20)


def test_an_abandoned_receiver_is_not_left_waiting_for_a_message_that_is_gone(
    device, monkeypatch, release
):
    def post_late(channel, kind, *content, post=Channel.post):
        if kind == "ship":
            interrupt.start_cancel()
            release.wait()
        post(channel, kind, *content)

    def step():
        pdev.recv(0) if pdev.rank() else pdev.send(np.ones(LARGE), 1)

    interrupt = pdev.CancellationManager()
    left = device.collect(footprint)
    monkeypatch.setattr(Channel, "post", post_late)
    with pytest.raises(pdev.CancelledError):
        device.execute(step, cancellation=interrupt)
    device.execute(int)
    release.set()
    assert_gone(left)


def test_an_error_with_no_transfer_agreed_leaves_the_job_alone():
    def step():
        relay.unpack, real = lambda _: 1 / 0, relay.unpack
        try:
            pdev.all_reduce(1)
        finally:
            relay.unpack = real

    with MpiDevice(2) as device:
        with pytest.raises(ZeroDivisionError):
            device.execute(step)
        assert device.is_alive()
