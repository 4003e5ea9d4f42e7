"""Stuck threads, Ctrl-C, and workers that die or fall silent."""

import importlib
import os
import re
import signal
import threading
import time

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.mpi import MpiDevice
from parallel_device.mpi.host import launching
from parallel_device.mpi.peers import transfers
from tests.mpi.ranks import assert_gone, footprint, script


def test_a_stuck_thread_is_shown_and_replaced_and_no_data_is_lost():
    def initialize():
        thread = threading.current_thread()
        thread.initialized = getattr(thread, "initialized", 0) + 1

    def stuck():
        v.assign(-1)
        if pdev.rank() == 1:
            threading.Event().wait()  # for ever
        pdev.barrier()

    with MpiDevice(2, initializer=initialize) as device:
        v, tensor = device.variable(5), device.execute(np.ones, 5000)
        left = device.collect(footprint)
        with pytest.raises(pdev.DeadlineExceededError, match="Still running: task:1") as caught:
            device.execute(stuck, timeout=0.5)
        assert "threading.Event().wait()  # for ever" in "".join(caught.value.__notes__)
        assert "device.restart()" in caught.value.__notes__[-1]
        assert [each.state for each in pdev.outcomes(caught.value)] == ["cancelled", "running"]
        assert device.collect(lambda x: pdev.all_reduce(x).sum() + v.value, tensor) == [10005] * 2
        assert device.collect(lambda: threading.current_thread().initialized) == [1, 1]
    assert_gone(left)


def test_a_step_that_is_abandoned_on_its_way_out_spoils_no_later_step(release):
    class Slow:
        def __reduce__(self):
            proxies.append(threading.current_thread())
            release.wait()
            return int, ()

    proxies = []
    with MpiDevice(1) as device:
        v = device.variable(0)
        with pytest.raises(pdev.DeadlineExceededError):
            device.execute(v.assign, Slow(), timeout=0.2)
        v.assign(1)
        release.set()
        proxies[0].join()
        assert device.unpack(v.value) == [1]


def test_ctrl_c_stops_the_step_and_leaves_the_workers(tmp_path):
    text = """
        import parallel_device as pdev
        from parallel_device.mpi import MpiDevice

        def spin():
            pdev.barrier()
            if pdev.rank() == 0:
                print("spinning")
                while True:
                    pass
            pdev.sleep(100)

        with MpiDevice(2) as device:
            v = device.variable(4)
            try:
                device.execute(spin)
            except KeyboardInterrupt:
                print(device.collect(lambda: int(pdev.all_reduce(v.value))))
    """
    with script(tmp_path, text) as program:
        assert program.stdout.readline() == "spinning\n"
        os.killpg(program.pid, signal.SIGINT)  # as a terminal does
        assert program.communicate()[0] == "[8, 8]\n"
        assert program.returncode == 0


def test_a_killed_rank_ends_the_step_and_restart_recovers(tmp_path):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def while_the_other_computes():
        pdev.barrier()
        while pdev.rank() == 0:
            pass
        die()

    def while_it_waits():
        if pdev.rank() == 1:
            threading.Timer(0.1, die).start()
            pdev.recv()
        pdev.sleep(100)

    def in_a_transfer():
        if pdev.rank() == 1:
            transfers.reductions.weighted = die  # between the two halves
        pdev.all_reduce(np.ones(1 << 22))

    with MpiDevice(2) as device:
        device.save(tmp_path / "saved", device.pack([-1, 3]))
        for step in (while_the_other_computes, while_it_waits, in_a_transfer):
            old = device.variable(1), device.execute(np.ones, 5000), device.create(list)
            left = device.collect(footprint)
            assert device.is_alive()
            began = time.monotonic()
            with pytest.raises(pdev.UnavailableError, match=r"has ended.*device\.restart"):
                device.execute(step)
            assert time.monotonic() - began < 5
            assert not device.is_alive()
            with pytest.raises(pdev.UnavailableError):
                device.execute(int)
            device.restart()
            assert_gone(left)
            with pytest.raises(pdev.DataLossError):
                old[0].assign(2)
            with pytest.raises(pdev.DataLossError):
                device.execute(np.sum, old[1])
            with pytest.raises(pdev.DataLossError):
                device.unpack(old[1])
            for use in (len, old[2]), (lambda handle=old[2]: len(handle.value),):
                with pytest.raises(pdev.DataLossError, match=r"PerDevice.*create it again"):
                    device.execute(*use)
            assert device.collect(len, device.create(list)) == [0, 0]
            assert device.collect(pdev.all_reduce, device.load(tmp_path / "saved")) == [2, 2]
    assert not device.is_alive()


def test_a_stopped_rank_is_lost_after_keep_alive_but_a_slow_one_is_not():
    with MpiDevice(2, keep_alive=1) as device:
        left = device.collect(footprint)
        device.execute(time.sleep, 1.3)
        os.kill(left[1][0][0], signal.SIGSTOP)
        with pytest.raises(pdev.UnavailableError, match=r"task:1 was silent for keep_alive=1 s"):
            device.execute(pdev.barrier)
    assert_gone(left)


@pytest.mark.parametrize("error", [KeyboardInterrupt, pdev.UnavailableError])
def test_a_restart_that_did_not_finish_asks_for_another(monkeypatch, error):
    def fail(*_):
        raise error("no workers")

    with MpiDevice(1) as device:
        old = device.execute(np.ones, 5000)
        with monkeypatch.context() as patch:
            patch.setattr(launching, "start", fail)
            with pytest.raises(error):
                device.restart()
        assert not device.is_alive()
        for use in (lambda: device.execute(int), lambda: device.replicate(np.ones(2))):
            with pytest.raises(pdev.UnavailableError, match=r"Call device\.restart\(\) again"):
                use()
        device.restart()
        assert device.collect(pdev.all_reduce, 1) == [1]
        with pytest.raises(pdev.DataLossError):
            device.unpack(old)


def test_an_error_on_the_way_to_or_from_a_worker_is_placed_at_the_users_line():
    def assert_placed(error, *task):
        with pytest.raises(error) as caught:
            device.execute(*task)
        row = caught.value.__notes__[-1].splitlines()[-1]
        assert re.search(r"failed with \w+ +test_failure.py:\d+ in assert_placed$", row), row

    class Unloadable:
        def __reduce__(self):
            return importlib.import_module, ("a_module_that_only_workers_have",)

    with MpiDevice(1) as device:
        assert_placed(pdev.InvalidArgumentError, lambda: device)
        assert_placed(ImportError, Unloadable)
        assert_placed(pdev.UnavailableError, os._exit, 1)
        assert_placed(pdev.UnavailableError, int)


def test_a_chunk_keeps_its_restriction_after_a_new_threads_initializer():
    with MpiDevice(1, initializer=list) as device:
        with pytest.raises(pdev.DeadlineExceededError):
            device.execute(lambda: threading.Event().wait(), timeout=0.1)
        with pytest.raises(pdev.FailedPreconditionError, match="cannot be called inside"):
            device.map(lambda x: x + pdev.all_reduce(1), np.arange(1))
