import gc
import os
import signal
import sys
import threading

import pytest

from tests.freeing import FREE_THREADED, ends


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_works():
    """A shell's background job ignores SIGINT, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def no_gil_comes_back():
    """Importing an extension that needs the GIL turns it on for good, which would hide races."""
    yield
    if FREE_THREADED:
        assert not sys._is_gil_enabled(), "an import or PYTHON_GIL has turned the GIL on"


@pytest.fixture(autouse=True)
def no_leaked_threads():
    """Every thread that a test started must end, abandoned ones too."""
    before = set(threading.enumerate())
    yield
    started = {t for t in set(threading.enumerate()) - before if not hasattr(t, "outlives_tests")}
    if started:
        gc.collect()
    assert [thread.name for thread in started if not ends(thread)] == []


@pytest.fixture
def release():
    """An event for device code to be stuck on. It is set when the test ends."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def fifo(tmp_path):
    """A way for one process to wait for another that the library knows nothing of."""
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


@pytest.fixture
def no_collector():
    """Only reference counts free anything, so a cycle shows as a leak."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def eager_switching():
    """Threads change places as often as they can, so that races show."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)
