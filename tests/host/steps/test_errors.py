"""An error's way out of a step leaves its traceback whole, and makes no cycle."""

import contextlib
import threading
import traceback
import weakref

import numpy as np
import pytest

import parallel_device as pdev
from tests.freeing import eventually


def fail(x):
    try:
        raise OSError
    except OSError:
        raise KeyError from None


def test_a_futures_error_has_the_devices_frames_and_context():
    with pdev.ParallelDevice(2) as device:
        error = device.submit(fail, 0).exception()
    assert [frame.name for frame in traceback.extract_tb(error.__traceback__)] == ["fail"]
    assert type(error.__context__) is OSError


def test_an_inherited_error_keeps_its_context():
    with pdev.ParallelDevice(2) as device, pytest.raises(KeyError) as caught:
        device.execute(abs, device.submit(fail, 0))
    assert type(caught.value.__context__) is OSError


WAYS_OUT = {
    "result": lambda device, *call: device.submit(*call).result(),
    "async_wait": lambda device, *call: (device.submit(*call), device.async_wait()),
    "close": lambda device, *call: (device.submit(*call), device.close()),
}


@pytest.mark.parametrize("way_out", WAYS_OUT.values(), ids=WAYS_OUT)
@pytest.mark.parametrize("step", [fail, lambda x: object()], ids=["on a device", "on the host"])
def test_a_submitted_steps_error_makes_no_cycle(no_collector, step, way_out):
    x, freed = np.ones(4), threading.Event()
    weakref.finalize(x, freed.set)
    with pdev.ParallelDevice(2) as device:
        with contextlib.suppress(KeyError, pdev.InvalidArgumentError):
            way_out(device, step, x)
        del x
        assert eventually(freed.wait, 5)
