import importlib.metadata
import os
import subprocess

import pytest

from tests.cli.conftest import COMMAND
from tests.device_thread.test_gate import NATIVE


def ask(gate):
    environment = {**os.environ, "PARALLEL_DEVICE_GATE": gate}
    return subprocess.run([*COMMAND, "--version"], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("gate", [NATIVE, "Python"])
def test_version_says_which_gate_is_in_use(gate):
    version = importlib.metadata.version("parallel-device")
    assert ask(gate.lower()).stdout == f"parallel-device {version}, with the {gate} gate\n"
