"""Arrays are written and read a block at a time."""

import contextlib
from unittest import mock

import numpy as np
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


def test_a_device_looks_only_at_the_shards_that_it_needs(tmp_path):
    with pdev.ParallelDevice(12) as device:
        device.save(tmp_path / "state", device.split(np.arange(100)), layout=pdev.Split(0))
    with (
        pdev.ParallelDevice(13) as device,
        mock.patch.object(shards, "_common", wraps=shards._common) as compare,
    ):
        assert device.concatenate(device.load(tmp_path / "state")).tolist() == list(range(100))
    assert 0 < compare.call_count < 12 + 13
