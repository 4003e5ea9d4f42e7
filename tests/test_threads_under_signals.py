"""`Thread.start` and `join` raise `RuntimeError`, and so may a signal handler that runs in them."""

import sys
import threading

import pytest

from device_thread import DeviceThread
from parallel_device.simulation.watchdog import _sheltered
from parallel_device.stress.leaks import Leaks


def interrupt(method):
    """Raise as `method` is entered, which is one of the places where Python runs handlers."""

    def handler(frame, event, argument):
        if event == "call" and frame.f_code is method.__code__:
            raise RuntimeError("the handler's")

    sys.setprofile(handler)  # which is unset once it has raised


@pytest.mark.parametrize("start", [lambda: _sheltered(int), lambda: DeviceThread("CPU:0")])
def test_starting_a_thread_lets_the_handlers_error_through(start):
    with pytest.raises(RuntimeError, match=r"^the handler's$"):
        interrupt(threading.Thread.start)
        start()


def test_so_does_looking_for_leaked_threads(release):
    leaks = Leaks(join_seconds=0)
    threading.Thread(target=release.wait).start()
    with pytest.raises(RuntimeError, match=r"^the handler's$"):
        interrupt(threading.Thread.join)
        leaks.sample(1)
