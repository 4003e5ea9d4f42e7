"""Make one mistake in fresh processes, and see what happens."""

import contextlib
import signal
import time

from processes import Job

from failures.mistakes import AFTERWARDS, BEFOREHAND, CONTROLS, PLANTED, kinds

LIMIT = 15  # seconds without an answer that count as a hang
COMPILE_LIMIT = 120
INTERRUPT_AFTER = 3


def check_controls(peer, settings):
    """Raise unless right programs give right results through this peer's file."""
    with _start(peer, settings) as job:
        for control in [*CONTROLS, AFTERWARDS]:
            _expect(job, *control)


def observe(peer, settings, programs):
    """The outcome, and the evidence for it."""
    with _start(peer, settings) as job:
        _expect(job, *BEFOREHAND)  # TensorFlow recovers worse from an error in a group's first call
        reports = _run(job, programs)
        states = {state for state, _ in reports}
        errors = [text for state, text in reports if state == "raised"]
        if "lacks" in states:
            return "n/a", ""
        if "died" in states:
            return "crash", job.output()[-300:]
        if not errors:
            return "hang" if "silent" in states else "no error", str(reports)
        if not any(_cause(programs) in error for error in errors):
            return "masked error", str(reports)
        if "silent" in states:
            return "error, unusable", str(reports)
        afterwards = _run(job, AFTERWARDS[0])
        if _totals(afterwards) != AFTERWARDS[1]:
            return "error, unusable", f"{reports}, then {afterwards}"
        return "pass", str(reports)


def _start(peer, settings):
    return contextlib.closing(Job("failures.child", peer, 2, settings=settings))


def _expect(job, programs, totals):
    reports = _run(job, programs)
    if "lacks" not in dict(reports) and _totals(reports) != totals:
        raise AssertionError(f"{job.peer} gave {reports} for {programs}\n{job.output()}")


def _run(job, programs):
    """Each process's state, and its value or error."""
    for connection in job.connections:
        with contextlib.suppress(OSError):  # a process that has died shows in the reports
            connection.send(programs)
    reports = _reports(job, COMPILE_LIMIT)
    if any(state != "ready" for state, _ in reports):
        return reports
    if "stall" in kinds(programs):
        time.sleep(INTERRUPT_AFTER)
        job.signal(signal.SIGINT)
    return _reports(job, LIMIT)


def _reports(job, limit):
    deadline = time.monotonic() + limit

    def report(connection):
        try:
            if connection.poll(max(0, deadline - time.monotonic())):
                return connection.recv()
        except (EOFError, OSError):
            return "died", None
        return "silent", None

    return [report(connection) for connection in job.connections]


def _totals(reports):
    return [total for state, totals in reports if state == "returned" for total in totals]


def _cause(programs):
    """What the error must mention. For calls that disagree, any error is accepted."""
    if "fail" in kinds(programs):
        return PLANTED
    return "KeyboardInterrupt" if "stall" in kinds(programs) else ""
