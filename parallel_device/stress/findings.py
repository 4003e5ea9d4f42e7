"""The report of the `stress` command: merged from its jobs, and as text, JSON and JUnit XML.

A program's error may not pickle, so a report goes through `portable` in the process that made it.
The other functions take only such reports.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from xml.etree import ElementTree

from device_thread.errors import brief
from parallel_device.runtime.failures import stacks
from parallel_device.stress.report import Failure, Report, counted, remarks, signature

FORMAT_VERSION = 1

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass
class ErrorText(Exception):
    """Stands in for a failure's error outside the process that raised it."""

    summary: str
    traceback: str
    signature: str  # of the failure


def portable(report: Report, verbose: bool) -> Report:
    """`report` with an `ErrorText` for each error. `verbose` keeps the library's frames."""
    failures = []
    for failure in report.failures:
        summary = _with_flags(brief(failure.error))
        traceback = _with_flags(stacks.error_text(failure.error, internals=verbose))
        failures.append(replace(failure, error=ErrorText(summary, traceback, signature(failure))))
    return replace(report, failures=failures)


def merged(parts: Sequence[Report]) -> Report:
    """The distinct failures of all jobs, each in its simplest form."""
    distinct: dict[str, Failure] = {}
    every = (failure for part in parts for failure in part.failures)
    for failure in sorted(every, key=lambda f: (not f.confirmed, f.devices, len(f.steps))):
        distinct.setdefault(_error(failure).signature, failure)
    warnings = dict.fromkeys(warning for part in parts for warning in part.warnings)
    complete = bool(parts) and all(part.complete for part in parts)
    assumptions = dict.fromkeys(each for part in parts if complete for each in part.assumptions)
    runs = sum(part.runs for part in parts)
    return Report(list(distinct.values()), list(warnings), runs, 0.0, complete, list(assumptions))


def as_text(report: Report, interrupted: bool) -> str:
    """The failures, the warnings, and a last line that sums them up."""
    kinds = [failure.kind for failure in report.failures]
    count = f"{counted(len(kinds), 'failure')} ({', '.join(kinds)})" if kinds else "No failure"
    summary = f"{count} in {counted(report.runs, 'run')}, {report.seconds:.1f} s"
    return "\n\n".join(
        [
            *(f"FAILED: {_text(failure)}" for failure in report.failures),
            *remarks(report),
            "Interrupted. " * interrupted + summary,
        ]
    )


def as_json(report: Report, interrupted: bool) -> str:
    """One object. A search that was cut short is not `ok`."""
    failures = [
        {
            "kind": failure.kind,
            "devices": failure.devices or None,
            "error": _error(failure).summary,
            "text": _text(failure),
            "command": failure.command,
            "token": failure.token or None,
            "steps": failure.steps if failure.token else (),
            "confirmed": failure.confirmed,
        }
        for failure in report.failures
    ]
    ok = report.ok and not interrupted
    head = {"format_version": FORMAT_VERSION, "ok": ok, "interrupted": interrupted}
    found = {"failures": failures, "warnings": report.warnings, "runs": report.runs}
    proof = {"complete": report.complete, "assumptions": report.assumptions}
    return json.dumps({**head, "seconds": report.seconds, **found, **proof})


def as_junit(report: Report, interrupted: bool, program: str) -> bytes:
    """A test case for each failure, or one that passes."""

    def add(
        parent: ElementTree.Element, tag: str, text: str = "", **attributes: str
    ) -> ElementTree.Element:
        child = ElementTree.SubElement(parent, tag, {k: _xml(v) for k, v in attributes.items()})
        child.text = _xml(text)
        return child

    root = ElementTree.Element("testsuites")
    suite = add(root, "testsuite", name="parallel-device stress", time=f"{report.seconds:.3f}")
    properties = add(suite, "properties")
    add(properties, "property", name="complete", value=json.dumps(report.complete))
    add(properties, "property", name="runs", value=str(report.runs))
    for number, failure in enumerate(report.failures, 1):
        case = add(suite, "testcase", classname=program, name=f"{number}: {failure.kind}")
        add(case, "failure", _text(failure), type=failure.kind, message=_error(failure).summary)
    if interrupted or not report.failures:
        case = add(suite, "testcase", classname=program, name="stress")
        if interrupted:
            add(case, "error", message="interrupted")
    suite.set("tests", str(len(suite.findall("testcase"))))
    suite.set("failures", str(len(report.failures)))
    suite.set("errors", str(int(interrupted)))
    add(suite, "system-out", "\n".join(remarks(report)))
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document


def _error(failure: Failure) -> ErrorText:
    assert isinstance(failure.error, ErrorText)
    return failure.error


def _text(failure: Failure) -> str:
    kind, error = failure.kind, _error(failure)
    if not failure.devices:  # its process was lost, and the traceback with it
        return f"{kind}: {error.summary}\n{failure.recipe}"
    return f"{kind} on {counted(failure.devices, 'device')}\n{error.traceback}\n\n{failure.recipe}"


def _with_flags(text: str) -> str:
    """A hang's message names an option of `explore`. Name the flag in its place."""
    return re.sub(r"(the run (?:took more than|passed)) max_", r"\1 --max-", text)


def _xml(text: str) -> str:
    """XML has no way at all to write some characters, so they are shown as Python escapes."""
    return _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
