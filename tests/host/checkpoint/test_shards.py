"""Arrays are written and read a block at a time."""

import contextlib

import pytest

import parallel_device as pdev
from parallel_device.host.checkpoint import shards
from tests.contract import test_checkpoints as contract


@pytest.mark.parametrize("block_bytes", [8, 40])
def test_blocks_may_end_anywhere_in_a_shard(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(shards, "BLOCK_BYTES", block_bytes)
    with contextlib.ExitStack() as stack:
        contract.test_another_mesh_gets_what_split_would_give(
            lambda mesh: stack.enter_context(pdev.ParallelDevice(mesh)), tmp_path
        )
