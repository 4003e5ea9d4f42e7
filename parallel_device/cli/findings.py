"""What `stress` found, as plain data that can leave a process, and as text, JSON and JUnit XML."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from xml.etree import ElementTree

from parallel_device.stress.report import counted

FORMAT_VERSION = 1

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True)
class Found:
    """One failure. `text` is the whole story, and failures of one `identity` look like one bug."""

    kind: str
    devices: int | None
    error: str
    text: str
    command: str
    identity: str
    token: str | None = None
    steps: tuple[str, ...] = ()
    confirmed: bool = False


@dataclass(frozen=True)
class Findings:
    """What one job has found so far, or all of them."""

    failures: list[Found] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    runs: int = 0


def merged(parts: Sequence[Findings]) -> Findings:
    """The distinct failures of all jobs, each in its simplest form."""
    distinct: dict[str, Found] = {}
    every = (found for part in parts for found in part.failures)
    for found in sorted(every, key=lambda f: (not f.confirmed, f.devices or 0, len(f.steps))):
        distinct.setdefault(found.identity, found)
    warnings = dict.fromkeys(warning for part in parts for warning in part.warnings)
    return Findings(list(distinct.values()), list(warnings), sum(part.runs for part in parts))


def as_text(findings: Findings, seconds: float, interrupted: bool) -> str:
    """The failures, the warnings, and a last line that sums them up."""
    kinds = [found.kind for found in findings.failures]
    count = f"{counted(len(kinds), 'failure')} ({', '.join(kinds)})" if kinds else "No failure"
    summary = f"{count} in {counted(findings.runs, 'run')}, {seconds:.1f} s"
    return "\n\n".join(
        [
            *(f"FAILED: {found.text}" for found in findings.failures),
            *(f"Warning: {warning}" for warning in findings.warnings),
            "Interrupted. " * interrupted + summary,
        ]
    )


def as_json(findings: Findings, seconds: float, interrupted: bool) -> str:
    """One object. A search that was cut short is not `ok`."""
    document = asdict(findings)
    for failure in document["failures"]:
        del failure["identity"]
    ok = not findings.failures and not interrupted
    head = {"format_version": FORMAT_VERSION, "ok": ok, "interrupted": interrupted}
    return json.dumps({**head, "seconds": seconds, **document})


def as_junit(findings: Findings, seconds: float, interrupted: bool, program: str) -> bytes:
    """A test case for each failure, or one that passes."""

    def add(
        parent: ElementTree.Element, tag: str, text: str = "", **attributes: str
    ) -> ElementTree.Element:
        child = ElementTree.SubElement(parent, tag, {k: _xml(v) for k, v in attributes.items()})
        child.text = _xml(text)
        return child

    root = ElementTree.Element("testsuites")
    suite = add(root, "testsuite", name="parallel-device stress", time=f"{seconds:.3f}")
    for number, found in enumerate(findings.failures, 1):
        case = add(suite, "testcase", classname=program, name=f"{number}: {found.kind}")
        add(case, "failure", found.text, type=found.kind, message=found.error)
    if interrupted or not findings.failures:
        case = add(suite, "testcase", classname=program, name="stress")
        if interrupted:
            add(case, "error", message="interrupted")
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(findings.failures)))
    suite.set("errors", str(int(interrupted)))
    add(suite, "system-out", "\n".join(findings.warnings))
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document


def _xml(text: str) -> str:
    """XML has no way at all to write some characters, so they are shown as Python escapes."""
    return _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
