"""The progress bar, in a real kernel."""

from pathlib import Path

import pytest
from jupyter_client import KernelManager
from traitlets.config import Config

CELL = """
import parallel_device as pdev
with pdev.ParallelDevice(1) as device:
    device.map_tasks(pdev.sleep, [0], progress=False)
    device.map_tasks(pdev.sleep, [0.11, 0, 0], progress=True)
"""


@pytest.fixture
def run_cell(tmp_path):
    config = Config(KernelManager={"transport": "ipc", "ip": str(tmp_path / "kernel")})
    manager = KernelManager(config=config)
    manager.start_kernel(cwd=Path(__file__).parents[2])
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(50)
        yield client.execute_interactive
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_one_output_of_the_cell_is_updated(run_cell):
    messages = []
    assert run_cell(CELL, output_hook=messages.append)["content"]["status"] == "ok"
    kinds = [m["msg_type"] for m in messages if m["msg_type"] not in ("status", "execute_input")]
    assert kinds[0] == "display_data" and set(kinds[1:]) == {"update_display_data"}
    shown = [m["content"] for m in messages if "display_data" in m["msg_type"]]
    assert len({each["transient"]["display_id"] for each in shown}) == 1
    counts = [each["data"]["text/plain"].split()[1] for each in shown]
    assert counts[:2] == ["0/3", "1/3"] and counts[-1] == "3/3"
    assert '<progress value="3" max="3">' in shown[-1]["data"]["text/html"]
