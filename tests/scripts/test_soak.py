"""`scripts/soak` passes on the library, and fails on a library that is broken on purpose."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"

PROGRAM = """
import runpy, threading
import parallel_device as pdev
from parallel_device.runtime import state
from parallel_device.runtime.failures import outcomes

def wrap(owner, name, wrapper):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(lambda: real(*args, **kwargs), *args))

kept = []
{}
runpy.run_module("soaking", run_name="__main__")
"""

# What is broken, and what the soak must say. `start` refuses a wrapped call, so none of those that
# the soak starts is wrapped.
SABOTAGE = {
    "a wrong sum on one rank": (
        "wrap(pdev, 'scan', lambda real, x: real() + (pdev.rank() == 1))",
        "wrong value: from scan on rank 1",
    ),
    "a wrong result of a started collective": (
        "wrap(pdev.Operation, 'wait', lambda real, operation: real() + 1"
        " if 'all_gather' in repr(operation) and pdev.rank() == 1 else real())",
        "wrong value: from started collectives on rank 1",
    ),
    "a cancellation for every error": (
        "wrap(outcomes, 'failure', lambda real, step: pdev.CancelledError()"
        " if type(real()).__name__ == 'PlantedError' else real())",
        "masked error: got CancelledError",
    ),
    "a timeout for every cancellation": (
        "wrap(outcomes, 'cancelled_error', lambda *_: pdev.DeadlineExceededError())",
        "unexplained error: got DeadlineExceededError",
    ),
    "a failed step that commits": (
        "wrap(outcomes, 'failure', lambda real, step: state.commit(step.members) or real())",
        "wrong variable",
    ),
    "threads that outlive their device": (
        "wrap(pdev.ParallelDevice, 'close', lambda real, device: kept.append(device))",
        "thread leak",
    ),
    "results that are kept": (
        "wrap(pdev.ParallelDevice, 'collect', lambda real, *_: kept.append(real()) or kept[-1])",
        "memory leak",
    ),
    "a list that grows": (
        "wrap(pdev.ParallelDevice, 'collect', lambda real, *_: kept.extend([0] * 999) or real())",
        "memory leak",
    ),
    "a message that never comes": (
        "wrap(pdev, 'probe', lambda *_: threading.Event().wait())",
        "Timeout (",
    ),
}


def soak(*options, sabotage=""):
    command = [sys.executable, "-c", PROGRAM.format(sabotage), "--seed", "1", *options]
    return subprocess.run(command, cwd=SCRIPTS, capture_output=True, text=True)


@pytest.mark.slow
def test_a_short_soak_passes_and_ends_steps_in_every_way():
    done = soak("--steps", "1000")
    assert (done.returncode, done.stderr) == (0, "")
    endings = {name: int(count) for count, name in re.findall(r"(?m)^ +(\d+) (\w+)$", done.stdout)}
    assert sum(endings.values()) == 1000
    errors = {f"{name}Error" for name in ("Planted", "Cancelled", "DeadlineExceeded", "Deadlock")}
    assert endings.keys() >= {"succeeded", *errors}


@pytest.mark.parametrize("broken", SABOTAGE)
@pytest.mark.slow
def test_the_soak_notices(broken):
    sabotage, complaint = SABOTAGE[broken]
    # Only those that end by running out of patience get little of it.
    options = {
        "thread leak": ("--steps", "24", "--patience", "4"),
        "Timeout (": ("--patience", "0.5"),
    }.get(complaint, ("--steps", "1000"))
    done = soak(*options, sabotage=sabotage)
    assert done.returncode == 1
    assert complaint in done.stderr
