import subprocess
import sys
import textwrap

import pytest

COMMAND = [sys.executable, "-P", "-m", "parallel_device"]  # -P: as the installed command starts
PRELUDE = "import sys, threading, time; import parallel_device as pdev"


@pytest.fixture
def write(tmp_path):
    """Saves a module, after one line of the usual imports."""

    def write(source, name="program.py"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{PRELUDE}\n{textwrap.dedent(source).lstrip()}")

    return write


@pytest.fixture
def run(tmp_path):
    def run(*words):
        return subprocess.run(
            [*COMMAND, "run", *words], cwd=tmp_path, capture_output=True, text=True, timeout=30
        )

    return run
