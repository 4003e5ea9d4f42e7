"""`blas_threads` with libraries that keep a limit for each thread."""

import os
import re
import subprocess
import sys

import pytest
import torch
from sklearn.utils._openmp_helpers import _openmp_effective_n_threads


def counts():
    """The threads of scikit-learn's OpenMP, and of torch with its OpenMP and its MKL."""
    of_torch = re.findall(r"_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info())
    return {_openmp_effective_n_threads(), torch.get_num_threads(), *map(int, of_torch)}


@pytest.fixture
def three_on_the_host():
    original = torch.get_num_threads()
    torch.set_num_threads(3)  # which torch also sets on each new thread, at its first call
    yield
    torch.set_num_threads(original)


@pytest.mark.usefixtures("three_on_the_host")
def test_devices_are_limited_and_the_host_is_not(make_device):
    before = counts()
    device = make_device(2)
    assert device.collect(counts) == [{1}, {1}]
    assert counts() == before and torch.get_num_threads() == 3
    device.close()
    assert counts() == before


@pytest.mark.needs("shared_memory")
@pytest.mark.usefixtures("three_on_the_host")
def test_each_device_has_its_own_limit_and_none_asks_for_none(make_device):
    devices = [make_device(1, blas_threads=threads) for threads in (1, 2, None)]
    assert [device.collect(torch.get_num_threads) for device in devices] == [[1], [2], [3]]


@pytest.mark.needs("shared_memory", "real_time")
def test_the_thread_that_replaces_an_abandoned_one_is_limited(make_device, release):
    device = make_device(1)
    with pytest.raises(TimeoutError):
        device.execute(release.wait, timeout=0.01)
    assert device.collect(counts) == [{1}]


def test_libraries_that_are_imported_after_the_device_opened_are_limited():
    program = """
import sys
from threadpoolctl import threadpool_info
import parallel_device as pdev
from parallel_device.mpi import MpiDevice

def counts():
    import scipy.linalg, sklearn.cluster, torch
    return {torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())}

with MpiDevice(1) as processes, pdev.ParallelDevice(2) as threads:
    assert "torch" not in sys.modules
    on_a_worker = processes.submit(lambda: counts() == {1})
    assert 2 in counts()
    assert threads.collect(counts) == [{1}, {1}]
    assert on_a_worker.result().components == (True,)
assert 1 not in counts()
"""
    two = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "2")
    subprocess.run([sys.executable, "-c", program], env=os.environ | two, check=True)
