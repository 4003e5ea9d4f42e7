"""A pytest test as a program for the stress runner. Only `pytest_hooks` imports this."""

from __future__ import annotations

import inspect
import os
import shlex
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import pytest

from device_thread.errors import InvalidArgumentError, printable
from parallel_device.host.progress import progress_bar
from parallel_device.runtime.failures.outcomes import add_note
from parallel_device.stress import tokens
from parallel_device.stress.exploration import Exploration, explore
from parallel_device.stress.replaying import name_checksum, reproduce
from parallel_device.stress.report import Failure, counted
from parallel_device.stress.running import Program
from parallel_device.stress.settings import Settings

_FIXTURE = "pdev_device"
_SKIPS = (pytest.skip.Exception, pytest.xfail.Exception)


class _StandIn:
    """What other fixtures get for `pdev_device`: they are set up once, and each run has its own."""

    def _refuse(self) -> NoReturn:
        _refuse(
            f"a fixture cannot use {_FIXTURE} in a stress test, because each run has a new device. "
            "Make it a plain function, and call it from the test."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # pytest probes values
            raise AttributeError(name)
        self._refuse()

    __len__ = _refuse


def stand_in(item: pytest.Function) -> object:
    """The value of `pdev_device` while a stress test is set up."""
    _check_signature(item)
    return _StandIn()


def select(items: Iterable[pytest.Item], text: str) -> list[pytest.Item]:
    """The stress test that a token was made for."""
    try:
        token = tokens.decode(text)
    except InvalidArgumentError as error:
        raise pytest.UsageError(f"--pdev-replay: {error}") from None
    found: list[pytest.Item] = [
        item
        for item in items
        if isinstance(item, pytest.Function) and name_checksum(_program(item)) == token.program
    ]
    if not found:
        raise pytest.UsageError(
            "--pdev-replay: the token belongs to none of the selected stress tests. Paste the "
            "whole command that was printed. If the test, its file or its parameters have new "
            "names, run it again without the token."
        )
    return found


def explore_test(item: pytest.Function) -> None:
    """Run a test under many schedules, and raise its first failure."""
    __tracebackhide__ = True
    _check(item)
    settings, progress = _settings(item)
    exploration = Exploration(_program(item), settings, partial(_command, item))
    try:
        with progress_bar("stress", settings.total_runs, shown=progress) as advance:
            exploration.run(advance)
    except BaseException:  # such as pytest-timeout's
        _attach(item, exploration.report().failures)
        raise
    report = exploration.report()
    # A skip in some runs must not hide a failure in others.
    failures = sorted(report.failures, key=_is_skip)
    warnings = [text for text in report.warnings if not text.startswith("the duration")]
    if failures:
        _attach(item, failures[1:], warnings)
        _raise(failures[0], "Found by a stress run, as")
    for warning in warnings:
        item.warn(pytest.PytestWarning(warning))


def replay_test(item: pytest.Function, token: str) -> None:
    """Run a test on a token's schedule, and raise its failure."""
    __tracebackhide__ = True
    _check(item)
    if failure := reproduce(_program(item), token, partial(_command, item)):
        _raise(failure, "Replayed as")


def _check_signature(item: pytest.Function) -> None:
    if _FIXTURE not in item._fixtureinfo.argnames:
        _refuse(f"a stress test must take {_FIXTURE} as an argument, and run its steps on that.")
    if inspect.iscoroutinefunction(item.obj) or inspect.isasyncgenfunction(item.obj):
        _refuse("a stress test cannot be async. Write a plain def.")


def _check(item: pytest.Function) -> None:
    _check_signature(item)
    if not isinstance(item.funcargs[_FIXTURE], _StandIn):
        _refuse(
            f"a stress test runs on simulators, so {_FIXTURE} cannot be overridden for it. "
            "Choose the devices with the devices mark."
        )


def _settings(item: pytest.Function) -> tuple[Settings, bool]:
    """The options of the test's marks, and whether to draw a bar."""
    mark = item.get_closest_marker("stress")
    assert mark is not None
    defaults = explore.__kwdefaults__ or {}
    if mark.args or mark.kwargs.keys() - defaults.keys():
        given = ", ".join([*map(repr, mark.args), *sorted(mark.kwargs.keys() - defaults.keys())])
        _refuse(f"the stress mark does not take {given}. Its keywords are {', '.join(defaults)}.")
    options = {**defaults, **mark.kwargs}
    if hasattr(item, "callspec") and _FIXTURE in item.callspec.params:
        if "devices" in mark.kwargs:
            _refuse("give the devices in the devices mark or in stress(devices=), not in both.")
        options["devices"] = item.callspec.params[_FIXTURE]
    progress = options.pop("progress")
    try:
        return Settings.checked(**options), progress
    except InvalidArgumentError as error:
        _refuse(f"in the stress mark, {error}")


def _program(item: pytest.Function) -> Program:
    def program(device: Any) -> Any:
        arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
        return item.obj(**{**arguments, _FIXTURE: device})

    # Tokens hold a checksum of the name, which must not depend on where pytest was started.
    program.__name__ = _test_id(item, _file(item).name)
    program.__module__ = item.module.__name__
    return program


def _file(item: pytest.Function) -> Path:
    return item.path if hasattr(item, "path") else Path(item.fspath)  # pytest 6


def _test_id(item: pytest.Function, file: str) -> str:
    """`file::Class::test[parameters]`. A node id may have more in it, such as xdist's group."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([file, *classes, item.name])


def _command(item: pytest.Function, token: str) -> str:
    config = item.config
    start = config.invocation_params.dir
    file = _file(item)
    file = file.relative_to(start) if file.is_relative_to(start) else file
    # `python -m pytest` also puts the current folder on the path, and imports may rest on that.
    argv = getattr(config, "workerinput", {}).get("mainargv", sys.argv)
    runner = "python -m pytest" if os.path.basename(argv[0]) == "__main__.py" else "pytest"
    return f"{runner} {shlex.quote(_test_id(item, str(file)))} --pdev-replay {token}"


def _is_skip(failure: Failure) -> bool:
    return isinstance(failure.error, _SKIPS)


def _attach(item: pytest.Function, failures: list[Failure], warnings: Iterable[str] = ()) -> None:
    """Show these below the test's error."""
    parts = [f"Also found: {failure}" for failure in failures if not _is_skip(failure)]
    parts += (f"Warning: {warning}" for warning in warnings)
    item.add_report_section("call", "stress", "\n\n".join(parts))


def _raise(failure: Failure, how: str) -> NoReturn:
    __tracebackhide__ = True
    error = failure.error
    if not _is_skip(failure):
        note = f"{how} {failure.kind} on {counted(failure.devices, 'device')}. {failure.recipe}"
        if isinstance(error, pytest.fail.Exception) and not error.pytrace:
            error.msg = f"{error.msg}\n{printable(note)}"  # pytest shows nothing else of it
        else:
            add_note(error, note)
    raise error


def _refuse(problem: str) -> NoReturn:
    raise pytest.fail.Exception(problem, pytrace=False) from None
