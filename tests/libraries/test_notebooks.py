"""Errors as a real kernel, and IPython in a terminal, show them."""

import re
import subprocess
import sys

import pytest
from jupyter_client import KernelManager

FUNCTIONS = """\
def divide():
    return pdev.all_reduce(1 // pdev.rank())
def disagree():
    return pdev.all_reduce(np.ones(1 + pdev.rank()))
def stuck(is_stuck):
    if pdev.rank(): is_stuck.set(), threading.Event().wait()
    raise ValueError(is_stuck.wait())
"""
IMPORTS = "import threading, numpy as np, parallel_device as pdev"
OUR_FRAME = r"File \S*(parallel_device|device_thread)/|skipping hidden"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """Runs a cell, and returns its traceback without colours. `FUNCTIONS` are the second cell."""
    folder = tmp_path_factory.mktemp("kernel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        manager = KernelManager(transport="ipc", ip=str(folder / "socket"))
        manager.start_kernel(cwd=folder)
    client = manager.client()
    client.start_channels()

    def run(cell):
        reply = client.execute(cell, reply=True, timeout=50, stop_on_error=False)["content"]
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(reply.get("traceback", ())))

    try:
        client.wait_for_ready(timeout=50)
        assert run(IMPORTS) == run(FUNCTIONS) == ""
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


@pytest.fixture(params=["pdev.ParallelDevice", "Simulator", "MpiDevice"], scope="module")
def notebook(request, kernel):
    kernel("from parallel_device.simulation import *; from parallel_device.mpi import *")
    assert kernel(f"device = {request.param}(2)") == ""
    yield kernel
    assert kernel("device.close()") == ""


def test_the_users_error_has_only_the_users_frames(notebook):
    shown = notebook("device.execute(divide)")
    assert (
        "Cell In[2], line 2, in divide" in shown and "----> 2     return pdev.all_reduce" in shown
    )
    assert re.search(r"failed with ZeroDivisionError +Cell In\[2\]:2 in divide", shown)
    assert re.search(r"started at Cell In\[\d+\]:1 in <module>", shown)
    assert not re.search(OUR_FRAME, shown)


def test_a_mismatch_names_the_cell_even_as_a_cause(notebook):
    shown = notebook("try: device.execute(disagree)\nexcept ValueError as e: raise KeyError from e")
    assert re.search(r"float64\[2\] +Cell In\[2\]:4 in disagree", shown)
    assert not re.search(OUR_FRAME, shown)


def test_a_stack_names_the_cell(kernel):
    shown = kernel("pdev.ParallelDevice(2, grace=0).execute(stuck, threading.Event())")
    assert 'File "Cell In[2]", line 6, in stuck\n    if pdev.rank():' in shown


def test_the_hosts_errors_lose_our_frames_until_they_are_asked_for(kernel):
    cell = "with pdev.ParallelDevice(1) as one: one.execute(divide, typo=1)"
    assert "TypeError" in (shown := kernel(cell)) and not re.search(OUR_FRAME, shown)
    kernel("%xmode --show")
    assert re.search(OUR_FRAME, kernel(cell))
    kernel("%xmode --hide")


def test_ipython_in_a_terminal(tmp_path):
    cells = f"{IMPORTS}\ndisagree = lambda: pdev.all_reduce(np.ones(1 + pdev.rank()))\n"
    cells += "pdev.ParallelDevice(2).execute(disagree)\n"
    options = "--simple-prompt", "--colors=nocolor", f"--ipython-dir={tmp_path}"
    shown = subprocess.run(
        [sys.executable, "-m", "IPython", *options], input=cells, capture_output=True, text=True
    ).stdout
    assert "Cell In[2]:1 in <lambda>" in shown and not re.search(OUR_FRAME, shown)
