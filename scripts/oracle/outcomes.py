"""On each rank: run a module of tests, and save how each has ended. `outcomes.py MODULE FOLDER`."""

import json
import os
import sys
import unittest
from pathlib import Path

from mpi4py import MPI

SEVERITY = "passed", "not covered", "failed"


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.by_test = {}

    def startTest(self, test):
        self.current = test.id()
        self.by_test[self.current] = "passed"

    def note(self, outcome):
        self.by_test[self.current] = max(self.by_test[self.current], outcome, key=SEVERITY.index)

    def addError(self, test, error):
        self.note("not covered" if error[0] is NotImplementedError else "failed")

    addFailure = addError

    def addSubTest(self, test, subtest, error):
        if error is not None:
            self.addError(test, error)

    def addSkip(self, test, reason):
        """Some tests skip themselves at a `NotImplementedError`. No other skip is expected."""
        is_refused = isinstance(getattr(sys.exception(), "__context__", None), NotImplementedError)
        self.note("not covered" if is_refused else "failed")


sys.path.insert(0, os.getcwd())
sys.modules["cupy"] = sys.modules["numba"] = None  # as mpi4py's own runner does
outcomes = Outcomes()
unittest.defaultTestLoader.loadTestsFromName(sys.argv[1]).run(outcomes)
Path(sys.argv[2], f"{MPI.COMM_WORLD.rank}.json").write_text(json.dumps(outcomes.by_test))
