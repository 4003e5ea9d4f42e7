"""The fixtures, and the tally that fails a session in which nothing was searched."""

import inspect

import pytest

import parallel_device as pdev
from parallel_device.rules.folding import Fold
from parallel_device.runtime.matching.transport import Transport
from tests.interleavings import modules, primitives
from tests.interleavings.explorer import explore
from tests.interleavings.schedule import Bounds

_tally = []


def pytest_addoption(parser):
    parser.addoption("--deeper", type=int, default=0, help="preemptions to add to every bound")
    parser.addoption("--every-successor", action="store_true", help="make no search strict")


@pytest.fixture
def search(request, monkeypatch, record_property):
    """`search(scenario, locks=2, lines=1)` returns the set of what the scenario returned.

    It searches twice: with up to `locks` preemptions at uses of locks and threads, and
    with up to `lines` preemptions at those and at any line of the scenario's file, or of a
    module in which threads meet.
    `strict` makes long scenarios affordable: see `Bounds`.
    """
    primitives.install(monkeypatch)
    deeper, lenient = map(request.config.getoption, ("deeper", "every_successor"))

    def run(scenario, where, bounds):
        outcomes = explore(scenario, bounds)
        label = f"{where}={bounds.preemptions}{' strict' if bounds.strict else ''}"
        record_property("search", (outcomes.total(), label))
        return set(outcomes)

    def search(scenario, *, locks=None, lines=None, strict=False):
        files = frozenset(map(inspect.getfile, [scenario, *modules.where_threads_meet()]))
        seen = set()
        strict = strict and not lenient
        if locks is not None:
            seen |= run(scenario, "locks", Bounds(locks + deeper, strict=strict))
        if lines is not None:
            seen |= run(scenario, "lines", Bounds(lines + deeper, files, strict))
        return seen

    return search


@pytest.fixture
def workers(monkeypatch):
    """Lets two members share a large reduction, and lists the rank that does each slice."""
    real_into, ranks = Fold.into, []

    def into(*args):
        primitives.point()
        ranks.append(pdev.rank())
        real_into(*args)

    monkeypatch.setattr(Fold, "into", into)
    monkeypatch.setattr(Transport, "workers", 2)
    return ranks


def pytest_runtest_logreport(report):
    if report.when == "call":
        name = report.nodeid.rpartition("/")[2]
        _tally.extend((*value, name) for key, value in report.user_properties if key == "search")


def pytest_sessionfinish(session):
    if not _tally and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED


def pytest_terminal_summary(terminalreporter, config):
    if config.get_verbosity() >= 0:
        for schedules, bound, name in _tally:
            terminalreporter.line(f"{schedules:8,} {bound:14} {name}")
    total = sum(schedules for schedules, _, _ in _tally)
    summary = f"{total:,} schedules in {len(_tally)} searches"
    terminalreporter.line(summary if _tally else "FAILED: no search was completed")
