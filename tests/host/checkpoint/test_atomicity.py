"""Whatever happens to a save, the folder holds the old state or the new."""

import contextlib
import errno
import fcntl
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.host.checkpoint import shards

ROWS = np.arange(100_000)


@pytest.fixture
def device():
    with pdev.ParallelDevice(2) as device:
        yield device


def save(device, folder, number):
    state = {"number": number, "rows": device.split(ROWS + number), "host": np.full(3, number)}
    device.save(folder, state)


def load(device, folder):
    """The number of the state in the folder, which must be whole."""
    state = device.load(folder)
    assert np.array_equal(device.concatenate(state["rows"]), ROWS + state["number"])
    assert state["host"].tolist() == [state["number"]] * 3
    return state["number"]


def is_tidy(folder):
    return len(os.listdir(folder)) == 5  # the manifest, the lock and three shards


def in_a_process(fn, folder):
    command = [sys.executable, __file__, fn.__name__, folder]
    subprocess.run(command, check=True, timeout=50)


def kill_savers(folder):
    """Runs in a process of its own, which has no threads when it forks."""
    chance, interrupted = random.Random(0), 0
    for _ in range(30):
        reports, report = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.close(reports)
                with pdev.ParallelDevice(2) as device:
                    for number in range(256):
                        save(device, folder, number)
                        os.write(report, bytes([number]))
            finally:
                os._exit(1)
        os.close(report)
        with open(reports, "rb", buffering=0) as pipe:
            finished = pipe.read(1)
            start = time.monotonic()
            finished += pipe.read(1)
            time.sleep(chance.random() * (time.monotonic() - start))  # some way into the next save
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            last = (finished + pipe.read())[-1]
        interrupted += not is_tidy(folder)
        with pdev.ParallelDevice(2) as device:
            assert load(device, folder) in (last, last + 1)
    assert interrupted


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_whole_state(device, tmp_path):
    in_a_process(kill_savers, tmp_path)
    save(device, tmp_path, -1)
    assert is_tidy(tmp_path)


def run_out_of_room(folder):
    """The system itself refuses the writes: in a shard's header, in its data, in the manifest."""
    with pdev.ParallelDevice(2) as device:
        save(device, folder, 1)
        for room in 0, 100, 300_000, 500_000:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            with pytest.raises(OSError, match="manifest-" if room == 500_000 else "shard-"):
                device.save(folder, [device.split(ROWS), "x" * 600_000])
            assert load(device, folder) == 1
            assert is_tidy(folder)


def test_a_write_that_finds_no_room_names_its_file(tmp_path):
    in_a_process(run_out_of_room, tmp_path)


@pytest.mark.parametrize("fault", [lambda: OSError(errno.ENOSPC, "full"), KeyboardInterrupt])
def test_a_full_disk_or_ctrl_c_after_any_disk_operation(device, tmp_path, monkeypatch, fault):
    def failing(real):
        def operation(*args):
            real(*args)
            if next(calls) == fatal:
                raise fault()

        return operation

    outcomes = []
    for fatal in range(8):  # noqa: B007
        save(device, tmp_path, 1)
        calls = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing(os.fsync))
            patch.setattr(os, "replace", failing(os.replace))
            with contextlib.suppress(type(fault())):
                save(device, tmp_path, 2)
        outcomes.append(load(device, tmp_path))
    # Three shards, the manifest and the folder are synced before the rename.
    assert outcomes == [1] * 5 + [2] * 3


def test_an_abandoned_writer_cannot_damage_a_later_save(tmp_path, monkeypatch, release):
    stuck, finished, write = threading.Event(), threading.Event(), shards.write

    def stall_or_fail(path, arrays):
        if pdev.rank() == 0:
            stuck.wait()
            raise OSError(errno.ENOSPC, "full")
        stuck.set()
        release.wait()
        try:
            return write(path, arrays)
        finally:
            finished.set()

    with pdev.ParallelDevice(2, grace=0.01) as device:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
            patch.setattr(shards, "write", stall_or_fail)
            save(device, tmp_path, 1)
        save(device, tmp_path, 2)
        release.set()
        finished.wait()
        assert load(device, tmp_path) == 2
        save(device, tmp_path, 3)
        assert is_tidy(tmp_path)


def save_often(folder):
    with pdev.ParallelDevice(2) as device:
        for number in range(30):
            save(device, folder, os.getpid() + number)


def test_loads_see_whole_states_while_savers_race(device, tmp_path):
    save(device, tmp_path, 0)
    seen = set()
    with ThreadPoolExecutor() as pool:
        savers = [pool.submit(in_a_process, save_often, tmp_path) for _ in range(2)]
        savers += [pool.submit(save_often, tmp_path) for _ in range(2)]
        while not all(saver.done() for saver in savers):
            seen.add(load(device, tmp_path))
        for saver in savers:
            saver.result()
    assert len(seen) > 1
    assert is_tidy(tmp_path)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "shard-1.npz"])
def test_a_folder_that_holds_anything_else_is_left_alone(device, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(pdev.FailedPreconditionError, match=name):
        save(device, tmp_path, 1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "{}"}


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, None])
def test_without_flock_a_save_is_refused_and_a_copy_loads(device, tmp_path, monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    @contextlib.contextmanager
    def without_flock():
        with monkeypatch.context() as patch:
            if code is None:
                patch.setitem(sys.modules, "fcntl", None)
            else:
                patch.setattr(fcntl, "flock", refuse)
            yield

    shared, local = tmp_path / "shared", tmp_path / "local"
    save(device, shared, 1)
    with without_flock():
        with pytest.raises(pdev.FailedPreconditionError, match="can then be copied") as raised:
            save(device, shared, 2)
        assert str(shared) in str(raised.value)
        assert (os.strerror(code) if code else "platform has no flock") in str(raised.value)
        assert load(device, shared) == 1
        assert is_tidy(shared)
    save(device, local, 2)
    shutil.copytree(local, shared, dirs_exist_ok=True)
    with without_flock():
        assert load(device, shared) == 2


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
