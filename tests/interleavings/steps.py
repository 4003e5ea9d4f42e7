"""Parts for scenarios that run whole steps."""

import contextlib

import numpy as np

import parallel_device as pdev
from device_thread import CancellationManager, CancelledError
from parallel_device.rules import arrays
from tests.interleavings import schedule
from tests.interleavings.explorer import attempt, together


@contextlib.contextmanager
def devices(count):
    # With no limit on the grace, a member that misses its wake-up is never abandoned.
    with schedule.unsearched():
        device = pdev.ParallelDevice(count, seed=0, blas_threads=None, grace=None)
    yield device
    with schedule.unsearched():
        assert device.collect(pdev.shift, 7) == [7] * count  # and it still works
        device.close()


def total():
    return pdev.all_reduce(10 ** pdev.rank())


def cancelled_meanwhile(program):
    manager = CancellationManager()

    def host():
        return attempt(lambda: (*device.collect(program, cancellation=manager),), CancelledError)

    with devices(2) as device:
        return together(host, manager.start_cancel)[0]


def large_array():
    """An array whose reduction two workers can share."""
    # Strided, so that the number of slices does not depend on the address.
    x = np.empty((arrays.SOLO_BYTES // 32 + 1, 2))[:, 0]
    x[:] = 10 ** pdev.rank()
    return x
