import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

import parallel_device as pdev


def blas():
    """Those with one limit for the process. tests/libraries/ has those with one for each thread."""
    return ThreadpoolController().select(threading_layer="pthreads")


def limits():
    return {library.num_threads for library in blas().lib_controllers}


@pytest.fixture(autouse=True)
def three_blas_threads():
    if not blas().lib_controllers:
        pytest.skip("this BLAS has no limit for the process")
    original = [(library, library.num_threads) for library in blas().lib_controllers]

    def apply(pairs):
        for library, threads in pairs:
            library.set_num_threads(threads)
        with blas().limit(limits=None):  # lets other threads change it
            pass

    apply((library, 3) for library, _ in original)
    yield
    apply(original)


def test_devices_have_one_blas_thread_until_the_last_close():
    with pdev.ParallelDevice(2) as device:
        assert device.collect(limits) == [{1}, {1}]
    assert limits() == {3}


def test_the_smallest_request_holds_and_none_asks_nothing():
    with pdev.ParallelDevice(1, blas_threads=None):
        assert limits() == {3}
        with pdev.ParallelDevice(1) as first, pdev.ParallelDevice(1, blas_threads=2):
            assert limits() == {1}
            first.close()
            assert limits() == {2}
        assert limits() == {3}


def test_another_thread_may_close_the_device():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pdev.ParallelDevice(1).close).result()
    assert limits() == {3}


def test_a_dropped_device_restores_the_limit():
    for worker in pdev.ParallelDevice(2).collect(threading.current_thread):
        worker.join(10)
    assert limits() == {3}


def test_a_device_that_fails_to_open_restores_the_limit():
    with pytest.raises(ZeroDivisionError):
        pdev.ParallelDevice(2, initializer=lambda: 1 / 0)
    assert limits() == {3}


def test_a_blas_that_threadpoolctl_cannot_see_gives_no_warning():
    program = """
import threadpoolctl
threadpoolctl._ALL_CONTROLLERS.clear()  # it knows NumPy's BLAS no more than it knows Accelerate
import parallel_device as pdev
assert not threadpoolctl.threadpool_info()
pdev.ParallelDevice(2).close()
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def test_concurrent_products_equal_the_serial_one():
    tall = np.random.default_rng(0).normal(size=(4000, 40))
    other = tall[:, ::-1].copy()
    with pdev.ParallelDevice(12) as device:
        serial = tall.T @ other
        agree = device.collect(lambda: all((tall.T @ other == serial).all() for _ in range(20)))
    assert agree == [True] * 12
