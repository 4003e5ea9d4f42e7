"""The progress bar of `map`, on a real terminal and off one."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pty = pytest.importorskip("pty")

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


def start(call, stderr):
    source = f"import numpy as np, parallel_device as pdev; print(pdev.ParallelDevice(2).{call})"
    return subprocess.Popen(
        [sys.executable, "-c", source],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "FORCE_COLOR": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )


def on_a_terminal(call):
    """What goes to standard output, a pipe, and to standard error, a terminal."""
    screen, terminal = pty.openpty()
    with start(call, terminal) as process, open(screen, "rb", buffering=0) as reader:
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while data := reader.read(4096):
                drawn += data
        return process.stdout.read(), drawn.decode()


def test_the_bar_counts_rows_and_leaves_standard_output_alone():
    call = "map_reduce(lambda x: print(end='.') or len(x), np.ones(9), chunk_rows=4, progress=True)"
    printed, drawn = on_a_terminal(call)
    assert printed == "...9\n"
    assert re.search(r"map_reduce .*9/9", drawn)


def test_a_failure_gives_the_cursor_back_before_the_traceback():
    _, drawn = on_a_terminal("map(lambda x: 1 / 0, np.ones(9), progress=True)")
    assert drawn.index(HIDE_CURSOR) < drawn.index(SHOW_CURSOR) < drawn.index("ZeroDivisionError")


def test_there_is_no_bar_unless_asked():
    assert on_a_terminal("map(np.negative, np.ones(2))") == ("[-1. -1.]\n", "")


def test_there_is_no_bar_off_a_terminal():
    with start("map(np.negative, np.ones(2), progress=True)", subprocess.PIPE) as process:
        assert process.communicate() == ("[-1. -1.]\n", "")
