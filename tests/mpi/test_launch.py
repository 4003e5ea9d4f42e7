"""Starting and ending a job, and who may join it."""

import json
import os
import pickle
import secrets
import socket
import struct
import sys

import pytest

import parallel_device as pdev
from parallel_device.mpi import MpiDevice
from parallel_device.mpi.host import launching
from tests.mpi.ranks import assert_gone, command_line, family, footprint, script

ENDINGS = {
    "close": "device.close(); input()",
    "collection": "del device; input()",
    "exit": "",
    "kill": "os.kill(os.getpid(), 9)",
    "kill in a step": "device.execute(lambda pid: (os.kill(pid, 9), time.sleep(99)), os.getpid())",
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS.keys())
@pytest.mark.slow
def test_nothing_is_left_behind(tmp_path, ending):
    text = f"""
        import json, os, time
        from parallel_device.mpi import MpiDevice
        from tests.mpi.ranks import footprint

        device = MpiDevice(2)
        print(json.dumps(device.collect(footprint)))
        {ending}
    """
    with script(tmp_path, text) as program:
        assert_gone(json.loads(program.stdout.readline()))
        assert os.listdir(tmp_path / "tmp") == []


def test_nothing_is_left_of_a_host_that_is_killed_while_its_workers_start(tmp_path):
    text = """
        import os
        from parallel_device.mpi import MpiDevice
        from parallel_device.mpi.host import launching

        def tell_and_die(launcher, text, tell=launching.Launcher.tell):
            tell(launcher, text)
            print(launcher._process.pid)
            os.kill(os.getpid(), 9)

        launching.Launcher.tell = tell_and_die
        MpiDevice(1)
    """
    with script(tmp_path, text) as program:
        assert_gone([([int(program.stdout.readline())], [])])
        assert os.listdir(tmp_path / "tmp") == []


def test_a_job_that_is_closed_exits_cleanly():
    with MpiDevice(2) as device:
        launcher = device._backend._job_now._launcher
    assert launcher.last_words() == "The launcher exited with status 0."


@pytest.mark.parametrize("address", [None, "127.0.0.1"])
def test_a_stranger_is_turned_away_and_cannot_read_the_secret(tmp_path, monkeypatch, address):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    def intrude_and_tell(launcher, text):
        invitation.update(json.loads(text))
        where, body = invitation["address"], pickle.dumps(Trap())
        with socket.socket(socket.AF_INET if address else socket.AF_UNIX) as stranger:
            stranger.connect(tuple(where) if address else where)
            stranger.sendall(secrets.token_bytes(64) + struct.pack("!IQ", 1, len(body)) + body)
            with stranger.makefile("rb") as answer:
                assert len(answer.read()) == 32  # the challenge, and then the end
        tell(launcher, text)

    invitation, tell = {}, launching.Launcher.tell
    monkeypatch.setattr(launching.Launcher, "tell", intrude_and_tell)
    with MpiDevice(1, address=address) as device:
        assert not (tmp_path / "unpickled").exists()
        [(pids, environment)] = device.collect(lambda: (family(), dict(os.environ)))
        assert invitation["secret"] not in str([environment, *map(command_line, pids)])


def test_a_launcher_of_ones_own_and_a_list_of_hosts_work():
    launcher = "mpiexec -n {n} -host {hosts}"
    with MpiDevice(2, hosts=["127.0.0.1:2"], launcher=launcher) as device:
        assert device.collect(pdev.all_reduce, 2) == [4, 4]
        left = device.collect(footprint)
    assert_gone(left)


def test_without_mpi_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(pdev.UnavailableError, match=r"cannot find.*'mpiexec'.*pip install mpich"):
        MpiDevice(2)


@pytest.mark.parametrize(
    ("launcher", "options", "message"),
    [
        (["sh", "-c", "echo no nodes; exit 3"], {}, r"(?s)ended first.*status 3.*\n  no nodes"),
        (["sh", "-c", "sleep 100"], {"start_timeout": 0.2}, "only 0 connected within"),
        ("mpiexec -n 1", {}, r"the job has 1 rank.*Pass \{n\}"),
    ],
)
def test_a_launcher_that_starts_no_job_is_reported(launcher, options, message):
    with pytest.raises(pdev.UnavailableError, match=message):
        MpiDevice(2, launcher=launcher, address="127.0.0.1", **options)


def test_a_missing_launcher_is_named_beside_the_one_that_exists():
    with pytest.raises(pdev.UnavailableError, match=r"'mpiexce'.*Leave out launcher.*/mpiexec\."):
        MpiDevice(2, launcher="mpiexce -n {n}")


def test_both_ends_of_a_launchers_output_are_shown_without_repeats():
    launcher = ["sh", "-c", "echo why; echo why; echo -----; seq 1000; exit 1"]
    with pytest.raises(pdev.UnavailableError) as caught:
        MpiDevice(2, launcher=launcher, address="127.0.0.1")
    shown = str(caught.value).partition("and said:")[2].split()
    assert shown == ["why", *map(str, [*range(1, 12), "...", *range(989, 1001)])]


def test_an_unknown_host_is_named():
    with pytest.raises(pdev.UnavailableError, match=r"cannot reach the host 'node\.invalid'"):
        MpiDevice(2, hosts=["node.invalid"])
    with pytest.raises(pdev.UnavailableError, match=r"(?s)could not start.*node\.invalid"):
        MpiDevice(2, hosts=["node.invalid"], address="127.0.0.1", start_timeout=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hosts": "node.invalid"}, "must be a list"),
        ({"hosts": ["-x"]}, "not a host name"),
        ({"hosts": ["a b.invalid"]}, "not a host name"),
        ({"hosts": ["a..invalid"]}, "not a host name"),
        ({"hosts": ["node.invalid"], "launcher": "mpiexec"}, "has no {hosts}"),
        ({"launcher": "'"}, "must be a command"),
        ({"keep_alive": 0}, "more than 0"),
        ({"seed": "x"}, "seed"),
        ({"devices": ["CPU:0"]}, "Pass the count"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(pdev.InvalidArgumentError, match=message):
        MpiDevice(**options)
