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
from parallel_device.mpi.peers import arrivals, links, network, progress
from parallel_device.runtime.clock import Clock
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


def leave_the_transfer_to_another_thread(fifo):
    """Rank 0 goes on only when rank 1 has posted a call, for which it does not poll itself."""
    if pdev.rank() == 0:
        fifo.read_text()
    else:
        progress.Progress.linger = lambda *_: fifo.write_text("")
        progress.Progress.park = Clock.park


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS.keys())
@pytest.mark.slow
def test_a_rank_that_runs_out_of_memory_gives_its_own_error(device, call, in_background, fifo):
    def step():
        x = np.zeros(HUGE)
        if in_background:
            leave_the_transfer_to_another_thread(fifo)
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
    assert "in <lambda>" in pdev.outcomes(caught.value)[1].recent_calls[-1]


def test_a_restart_brings_the_device_back():
    def step():
        links.CollectiveLink.all_gather = lambda *_: 1 / 0
        pdev.all_reduce(np.ones(LARGE))

    with MpiDevice(2) as device:
        with pytest.raises(ZeroDivisionError):
            device.execute(step, timeout=20)
        assert not device.is_alive()
        device.restart()
        assert device.collect(lambda: pdev.all_reduce(np.ones(LARGE)).sum()) == [2 * LARGE] * 2


def test_a_transfer_that_fails_while_its_device_computes_gives_its_error(device):
    def step():
        if pdev.rank() == 0:
            pdev.recv(1)
            return pdev.all_reduce(np.ones(LARGE))
        links.CollectiveLink.all_gather = lambda *_: np.empty(1 << 60, np.uint8)
        pdev.start(pdev.all_reduce, np.ones(LARGE))
        pdev.send("go on", 0)
        return threading.Event().wait()

    with pytest.raises(MemoryError) as caught:
        device.execute(step, timeout=20)
    assert "workers are gone" in caught.value.__notes__[0]


def test_an_exception_that_is_thrown_into_the_agreement_counts(device):
    def send_and_be_interrupted(self, *packet, send=network.Network.send):
        send(self, *packet)
        thread = ctypes.c_ulong(threading.get_ident())
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(TimeoutError))

    def step():
        if pdev.rank() == 1:
            network.Network.send = send_and_be_interrupted
        pdev.all_reduce(np.ones(LARGE))

    with pytest.raises(TimeoutError) as caught:
        device.execute(step, timeout=20)
    assert "workers are gone" in caught.value.__notes__[0]


def test_a_signal_to_a_worker_in_a_transfer_loses_it(device):
    def interrupt(*_):
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()

    def step():
        if pdev.rank() == 1:
            links.CollectiveLink.all_gather = interrupt
        pdev.all_reduce(np.ones(LARGE))

    with pytest.raises(pdev.UnavailableError, match="has ended"):
        device.execute(step, timeout=20)


def test_an_error_outside_a_transfer_leaves_the_job_alone():
    def step():
        arrivals.perform_on, real = lambda *_: 1 / 0, arrivals.perform_on
        try:
            pdev.all_reduce(1)
        finally:
            arrivals.perform_on = real

    with MpiDevice(2) as device:
        with pytest.raises(ZeroDivisionError):
            device.execute(step)
        assert device.is_alive()


def test_a_worker_without_memory_for_an_argument_says_so_and_lives_on():
    with MpiDevice(1) as device:
        device.execute(limit_memory)
        for task in (
            (len, np.zeros(HUGE)),
            (len, device.replicate(np.zeros(HUGE))),
            (len, bytes(8 * HUGE)),
        ):
            with pytest.raises(MemoryError, match="Unable to allocate 160,000"):
                device.execute(*task)
        assert device.collect(len, np.zeros(LARGE)) == [LARGE]
