"""Users' text may come from data, and must not steer the terminal that shows an error."""

import contextlib
import threading
import traceback

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.cli import main
from parallel_device.simulation import Simulator
from parallel_device.stress import explore

TEXT = "\x9b\u202e\x1b[2J\r"


class Key(str):
    __repr__ = str.__str__


def named(fn):
    """`fn`, as if `TEXT` were its name and that of its file."""
    code = fn.__code__.replace(co_name=TEXT, co_filename=f"{TEXT}.py")
    return type(fn)(code, fn.__globals__)


def fail_differently():
    try:
        pdev.barrier() if pdev.rank() else None
    finally:
        raise KeyError(TEXT) if pdev.rank() else ValueError("plain")


def check(text):
    assert "1b[2J" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "step",
    [
        lambda: pdev.barrier(label=TEXT * pdev.rank() or "other"),
        lambda: pdev.recv(tag=TEXT),
        lambda: pdev.all_reduce({Key(TEXT): np.ones(1 + pdev.rank())}),
        lambda: pdev.all_reduce(1, over="missing"),
        named(lambda: pdev.rank() or pdev.barrier()),
        fail_differently,
    ],
    ids=["label", "tag", "key", "axis", "file and function", "a sibling's error"],
)
def test_an_error_shows_them_escaped(make_device, step):
    with pytest.raises((pdev.ParallelDeviceError, ValueError)) as caught:
        make_device({TEXT: 2}).execute(step)
    check("".join(traceback.format_exception_only(caught.value)))


@pytest.mark.needs("shared_memory", "real_time")
def test_so_does_the_stack_of_a_stuck_device(make_device, release):
    def step(is_stuck, release):
        if pdev.rank():
            is_stuck.set()
            release.wait()
        is_stuck.wait()
        raise ValueError

    with pytest.raises(ValueError) as caught:
        make_device(2, grace=0).execute(named(step), threading.Event(), release)
    check(next(note for note in caught.value.__notes__ if note.startswith("Stack of CPU:1")))


def test_so_does_a_warning():
    with pdev.ParallelDevice(1, placement="warn") as device, pytest.warns() as caught:
        device.execute(len, {TEXT: np.ones(1)})
    check(str(caught[0].message))


def test_so_do_reports():
    def program(device):
        device.execute(named(lambda: pdev.all_reduce(1, label=TEXT)))
        raise ValueError(TEXT)

    with Simulator({TEXT: 2}) as device, contextlib.suppress(ValueError):
        program(device)
    check(f"{device!r}\n{device.report()}")
    check(str(explore(program, devices=[2], runs=1)))


@pytest.mark.parametrize("words", [["calibrate", TEXT], ["run", "program.py", TEXT]])
def test_so_does_the_command(words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.suppress(SystemExit):
        main(words)
    check(capsys.readouterr().err)
