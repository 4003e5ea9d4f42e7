"""The pytest plugin: `pdev_device`, the `devices` and `stress` marks, and `--pdev-replay`.

pytest loads it in every project that has the package installed, and importing anything inside
the package imports NumPy. So this file is installed at the top level, as `pytest_parallel_device`,
and imports the package only inside functions. That is a copy even in an editable install:
reinstall after changing it.

Those projects may have an old pytest, so only a test that uses us may need more than pytest 6.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pytest

_DEFAULT_DEVICES = 2  # not the number of cores, so that a test means the same on every machine

_REPLAYED = "_parallel_device_replayed"  # an attribute of the config, as pytest 6 has no stash


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--pdev-replay`."""
    parser.getgroup("parallel-device").addoption(
        "--pdev-replay",
        metavar="TOKEN",
        help="run only the stress test that printed TOKEN, once, on the schedule that failed",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marks."""
    for line in (
        "devices(*counts): repeat a test that uses pdev_device for each count or mesh",
        "stress(**options): run a test that takes pdev_device under parallel_device.stress.explore",
    ):
        config.addinivalue_line("markers", line)


@pytest.hookimpl(hookwrapper=True)  # `wrapper` needs pluggy 1.1
def pytest_cmdline_main(config: pytest.Config) -> Iterator[None]:
    """Keep a replay out of pytest-xdist's workers, where no debugger reaches."""
    if _token(config) is not None and hasattr(config.option, "numprocesses"):
        config.option.numprocesses = 0
    yield


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Repeat a test for each argument of its `devices` mark."""
    mark = metafunc.definition.get_closest_marker("devices")
    if mark is None or "pdev_device" not in metafunc.fixturenames:
        return
    if mark.kwargs or not mark.args or not all(isinstance(a, int | Mapping) for a in mark.args):
        pytest.fail(
            f"{metafunc.definition.name}: give the devices mark counts or meshes, one by one, "
            'as in devices(2, 3, {"dp": 2, "tp": 2})',
            pytrace=False,
        )
    metafunc.parametrize("pdev_device", mark.args, indirect=True, ids=_label)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """For a replay, keep only the token's test."""
    if (token := _token(config)) is not None:
        from parallel_device.stress import pytest_runs

        kept = pytest_runs.select(filter(_is_stressed, items), token)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept


@pytest.fixture
def pdev_device(request: pytest.FixtureRequest) -> Iterator[object]:
    """A `ParallelDevice`: 2 devices, or as the `devices` mark says. A simulator under `stress`."""
    if request.node.get_closest_marker("stress") is not None:
        from parallel_device.stress import pytest_runs

        yield pytest_runs.stand_in(request.node)
    else:
        from parallel_device import ParallelDevice

        with ParallelDevice(getattr(request, "param", _DEFAULT_DEVICES)) as device:
            yield device


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Explore or replay a stress test, in place of calling it once."""
    __tracebackhide__ = True
    if not _is_stressed(pyfuncitem):
        return None
    from parallel_device.stress import pytest_runs

    if (token := _token(pyfuncitem.config)) is None:
        pytest_runs.explore_test(pyfuncitem)
    else:
        pytest_runs.replay_test(pyfuncitem, token)
        setattr(pyfuncitem.config, _REPLAYED, True)
    return True


def pytest_sessionfinish(session: pytest.Session) -> None:
    """A replay that was skipped, or that failed as expected, must not look like a fix."""
    config = session.config
    is_unproven = _token(config) is not None and not hasattr(config, _REPLAYED)
    if is_unproven and session.exitstatus == pytest.ExitCode.OK and not config.option.collectonly:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
        session.shouldfail = "--pdev-replay: the test did not run to its end"


def _token(config: pytest.Config) -> str | None:
    token: str | None = config.getoption("pdev_replay")
    return token


def _is_stressed(item: pytest.Item) -> bool:
    # Many projects have a `stress` mark of their own, which is bare or has other options.
    mark = item.get_closest_marker("stress")
    uses_device = "pdev_device" in getattr(item, "fixturenames", ())
    return mark is not None and (
        uses_device or (mark in item.own_markers and "runs" in mark.kwargs)
    )


def _label(devices: int | Mapping[str, int]) -> str:
    if isinstance(devices, Mapping):
        return ",".join(f"{axis}={size}" for axis, size in devices.items())
    return f"devices={devices}"
