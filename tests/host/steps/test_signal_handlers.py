"""A signal handler that uses the device that it has interrupted must not wait for itself."""

import os
import signal
import threading

import pytest

import parallel_device as pdev
from parallel_device.host.steps.sequence import StepSequence


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda action: signal.signal(signal.SIGUSR1, lambda *_: action())
    signal.signal(signal.SIGUSR1, before)


USES = {
    "save": lambda device, path: device.save(path, 1),
    "execute": lambda device, path: device.execute(pdev.rank),
    "submit": lambda device, path: device.submit(pdev.rank).result(),
    "async_wait": lambda device, path: device.async_wait(),
    "close": lambda device, path: device.close(),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_handler_in_the_middle_of_a_step_is_refused(use, on_signal, tmp_path):
    def signal_the_host():
        if pdev.rank() == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        pdev.sleep(600)

    with pdev.ParallelDevice(2) as device:
        on_signal(lambda: use(device, tmp_path))
        with pytest.raises(pdev.FailedPreconditionError, match="Set a flag in the handler"):
            device.execute(signal_the_host)
        assert device.collect(pdev.rank) == [0, 1]


def test_a_handler_in_the_middle_of_a_submit_is_refused(on_signal, monkeypatch):
    def enter_and_signal(sequence, request):
        monkeypatch.undo()
        is_first = sequence.enter(request)
        signal.raise_signal(signal.SIGUSR1)
        return is_first

    with pdev.ParallelDevice(2) as device:
        on_signal(lambda: device.collect(pdev.rank))
        monkeypatch.setattr(StepSequence, "enter", enter_and_signal)
        with pytest.raises(pdev.FailedPreconditionError, match="Set a flag in the handler"):
            device.submit(pdev.rank)
        assert device.collect(pdev.rank) == [0, 1]


def test_a_handler_in_the_middle_of_a_save_is_refused(on_signal, tmp_path, monkeypatch):
    with pdev.ParallelDevice(2) as device:
        device.save(tmp_path, "old")
        on_signal(lambda: device.save(tmp_path, "the handler's"))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", lambda *_: signal.raise_signal(signal.SIGUSR1))
            with pytest.raises(pdev.FailedPreconditionError, match="Set a flag in the handler"):
                device.save(tmp_path, "new")
        assert device.load(tmp_path) == "old"
