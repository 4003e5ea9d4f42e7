"""The contract suite runs on every backend, and uses public names alone.

A test that relies on something that not every backend has says so with `@pytest.mark.needs(...)`:

- "shared_memory": device code sees the host's own Python objects and memory;
- "real_time": devices run at the same time as each other and as the host, on the real clock, so
  device code may block on an event that a sibling sets, or that the host sets after `submit`;
- "many_devices": dozens of devices are cheap.
"""

import contextlib

import pytest

import parallel_device as pdev
from parallel_device.simulation import Simulator
from tests.mpi.recycled import RecycledMpiDevice

BACKENDS = {
    "threads": (pdev.ParallelDevice, {"shared_memory", "real_time", "many_devices"}),
    "simulator": (Simulator, {"shared_memory", "many_devices"}),
    "mpi": (RecycledMpiDevice, {"real_time"}),
}


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        needs = {need for mark in metafunc.definition.iter_markers("needs") for need in mark.args}
        able = {name: kind for name, (kind, has) in BACKENDS.items() if needs <= has}
        assert able, f"no backend has {needs}"
        metafunc.parametrize("backend", able.values(), ids=able.keys())


@pytest.fixture
def make_device(backend):
    """Opens devices as `ParallelDevice(...)` does, and closes them when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(backend(*args, **kwargs))
