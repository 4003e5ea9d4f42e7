"""Real ranks on two hosts whose links can be cut. `scripts/test-hosts` makes the hosts."""

import contextlib
import os
import re
import runpy
import select
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.mpi import MpiDevice
from tests.mpi.ranks import pidfd_open

LAUNCHER = os.environ.get("TEST_HOSTS_LAUNCHER")
KEEP_ALIVE = 3
LEEWAY = 1.5  # for a busy machine to deliver the error

pytestmark = pytest.mark.skipif(LAUNCHER is None, reason="scripts/test-hosts runs these")


@pytest.fixture
def device():
    with MpiDevice(2, hosts=["alpha", "beta"], launcher=LAUNCHER, keep_alive=KEEP_ALIVE) as device:
        yield device


@contextlib.contextmanager
def cut(host):
    """Take the host off the bridge. Its link stays up, so packets vanish and nobody is told."""
    subprocess.run(["ip", "link", "set", "dev", host, "nomaster"], check=True)
    try:
        yield
    finally:
        subprocess.run(["ip", "link", "set", "dev", host, "master", "hub"], check=True)


@contextlib.contextmanager
def reported_within_keep_alive():
    start = time.monotonic()
    with pytest.raises(pdev.UnavailableError, match=r"task:1 was silent for keep_alive=3 s"):
        yield
    assert time.monotonic() - start < KEEP_ALIVE + LEEWAY


@contextlib.contextmanager
def workers_end(device):
    """By the end of the block, or soon after it, the device's processes have exited."""
    with contextlib.ExitStack() as stack:
        processes = [pidfd_open(pid) for pid in device.collect(os.getpid)]
        for process in processes:
            stack.callback(os.close, process)
        yield
        for process in processes:
            assert select.select([process], [], [], 5 * KEEP_ALIVE)[0]


def bytes_sent_by(host):
    table = subprocess.check_output(
        ["ip", "netns", "exec", host, "cat", "/proc/net/dev"], text=True
    )
    return int(table.partition("eth0:")[2].split()[8])


def test_training_recovers_from_a_cut_link_with_the_bits_of_threads(device, tmp_path, capsys):
    train = runpy.run_path(Path(__file__).parents[2] / "scripts/examples/survive.py")["train"]
    with pdev.ParallelDevice(2) as threads:
        expected = train(threads, tmp_path / "threads", 12)
    assert device.collect(socket.gethostname) == ["alpha", "beta"]

    train(device, tmp_path / "hosts", 6)
    old = device.execute(lambda: np.ones(3))
    # The workers must end while the link is still cut, though nobody can tell beta's to.
    with contextlib.ExitStack() as mend, workers_end(device):
        mend.enter_context(cut("beta"))
        with reported_within_keep_alive():
            train(device, tmp_path / "hosts", 12)
        assert not device.is_alive()

    device.restart()
    assert device.is_alive()
    assert device.collect(socket.gethostname) == ["alpha", "beta"]
    with pytest.raises(pdev.DataLossError):
        device.unpack(old)
    capsys.readouterr()
    assert train(device, tmp_path / "hosts", 12).tobytes() == expected.tobytes()
    assert capsys.readouterr().out.startswith("Resuming after step 4\n")


def test_a_link_cut_amid_transfers_is_reported(device, fifo):
    length = 1 << 21

    def transfer():
        x = np.ones(length)
        for number in range(2000):
            pdev.all_reduce(x)
            if number == 0 and pdev.rank() == 0:
                fifo.write_text("")

    before = bytes_sent_by("beta")
    with contextlib.ExitStack() as mend, workers_end(device):
        device.start_execute(transfer)
        fifo.read_text()
        assert bytes_sent_by("beta") - before > 4 * length  # not through shared memory
        mend.enter_context(cut("beta"))
        with reported_within_keep_alive():
            device.join()
    device.restart()
    assert device.collect(lambda: pdev.all_reduce(np.ones(length)).min()) == [2, 2]


def test_calls_that_pile_up_on_a_slow_link_are_no_deadlock_and_survive_failures(device):
    def step(fails):
        other, lengths = 1 - pdev.rank(), [1, 2000, 20_000] * 4
        started = [pdev.start(pdev.all_reduce, np.full(length, 1.0)) for length in lengths]
        for length in lengths:
            pdev.send(np.full(length, fails + 1.0), other)
        pdev.sleep(0.05 * other)  # so that packets come before they are looked for
        if fails and other:
            raise KeyError
        return {pdev.recv().mean() for _ in lengths}, {each.wait().mean() for each in started}

    limit = "root tbf rate 20mbit burst 16kb latency 2s"
    with contextlib.ExitStack() as stack:
        for host in "alpha", "beta":
            subprocess.run(f"tc -n {host} qdisc add dev eth0 {limit}".split(), check=True)
            stack.callback(subprocess.run, f"tc -n {host} qdisc del dev eth0 root".split())
        for _ in range(2):
            with pytest.raises(KeyError):
                device.execute(step, True)
            assert device.collect(step, False, timeout=30) == [({1}, {2})] * 2


def test_a_host_that_is_cut_off_fails_the_start():
    with cut("beta"), pytest.raises(pdev.UnavailableError, match="could not start 2 MPI worker"):
        MpiDevice(2, hosts=["alpha", "beta"], launcher=LAUNCHER, start_timeout=2)


def test_with_only_a_launcher_workers_are_not_told_the_loopback_address_of_our_name():
    assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"
    with MpiDevice(2, launcher=LAUNCHER.replace("{hosts}", "alpha,beta")) as device:
        assert device.collect(socket.gethostname) == ["alpha", "beta"]


@pytest.mark.parametrize("here", ["localhost:1", "head"])
def test_this_machine_may_be_the_first_of_the_hosts(here, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "eth0,hub")  # head's link is the bridge itself
    monkeypatch.setenv("UCX_TCP_BRIDGE_ENABLE", "y")
    with MpiDevice(2, hosts=[here, "beta"], launcher=LAUNCHER) as device:
        assert device.collect(socket.gethostname) == ["head", "beta"]


def test_an_address_that_workers_cannot_reach_is_reported_with_one_that_they_can(tmp_path):
    (tmp_path / "program.py").write_text("def main(device): print(device.collect(int))")
    command = [sys.executable, "-m", "parallel_device", "run", tmp_path / "program.py"]
    command += ["--backend=mpi", "--devices=2", "--hosts=alpha,beta", f"--launcher={LAUNCHER}"]
    refused = subprocess.run([*command, "--address=127.0.0.1"], capture_output=True, text=True)
    advice = (
        r"(?:alpha|beta) cannot reach the host .* on 127\.0\.0\.1\..*--address.* It has (\S+)\."
    )
    address = re.search(advice, refused.stderr)[1]
    assert subprocess.check_output([*command, "--address", address], text=True) == "[0, 0]\n"
