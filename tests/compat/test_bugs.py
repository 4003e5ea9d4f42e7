"""The planted bugs are found in their mpi4py forms, and their twins are not flagged."""

import runpy
from pathlib import Path

import pytest

from parallel_device.compat import mpi4py_program
from parallel_device.stress import explore, replay

BUGS = Path(__file__).parent / "scripts" / "bugs.py"
CASES = runpy.run_path(str(BUGS))["CASES"]
ENDLESS = "token_passes_work_in_flight"


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_bug_is_found_and_its_twin_is_proved(name):
    _, kind, options, _ = CASES[name]
    options = options | {"exhaustive": True, "runs": 40 if name == ENDLESS else 300}
    buggy = mpi4py_program(BUGS, [name], compare_output=True)
    failure = {each.kind: each for each in explore(buggy, **options).failures}[kind]
    assert failure.confirmed
    with pytest.raises(Exception, match=f"Replayed as {kind}"):
        replay(buggy, failure.token)
    report = explore(mpi4py_program(BUGS, [name, "twin"], compare_output=True), **options)
    assert (report.failures, report.complete) == ([], name != ENDLESS)
