"""Reading the stack of a thread that is running."""

import gc
import subprocess
import sys
import threading

import pytest

from parallel_device.runtime.failures import stacks

# Every allocation starts a collection, and every collection lets the other thread run.
RACE = """
import gc, os, threading, time
from parallel_device.runtime.failures import stacks

def narrow(depth):
    return narrow(depth - 1) if depth else time.sleep(0)

def wide(depth, a=1, b=2, c=3):
    return wide(depth - 1, lambda: 0) if depth else time.sleep(0)

def work():
    while True:
        narrow(8), wide(6)

thread = threading.Thread(target=work, daemon=True)
thread.start()
gc.callbacks.append(lambda *_: time.sleep(0))
gc.set_threshold(1, 10**9, 10**9)
for _ in range(300):
    names = [each.f_code.co_name for each, _ in stacks.walk(stacks.innermost()[thread.ident])]
    assert names[-1] == "_bootstrap", names
assert gc.isenabled()
os._exit(0)
"""


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="an allocation collects only in 3.11")
def test_a_collection_cannot_let_a_thread_run_on_while_its_frame_is_read():
    done = subprocess.run([sys.executable, "-c", RACE], capture_output=True, text=True, timeout=50)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        stack = [each for each, _ in stacks.walk(stacks.innermost()[threading.get_ident()])]
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert sys._getframe() in stack
