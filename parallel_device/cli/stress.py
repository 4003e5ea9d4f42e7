"""Search for a schedule that breaks a program, or replay one."""

import argparse
import contextlib
import io
import os
import re
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from device_thread.errors import FailedPreconditionError, InvalidArgumentError, printable
from parallel_device.cli import outputs, programs, values
from parallel_device.cli.failures import Status, UsageError
from parallel_device.runtime.failures import stacks
from parallel_device.stress import Report, findings, jobs, tokens
from parallel_device.stress.exploration import Exploration
from parallel_device.stress.replaying import reproduce
from parallel_device.stress.settings import Sends, Settings
from parallel_device.stress.soak import Soak

_MAX_JOBS = 60 if sys.platform == "win32" else 256  # Windows waits on few pipes at once
_EXIT_SECONDS = 2.0
_SILENCE_SECONDS = 5.0  # beyond --max-seconds, so that a job that can report a hang does


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `stress`."""
    add = parser.add_argument
    count = partial(add, type=values.count, metavar="N")
    seconds = partial(add, type=values.seconds, metavar="SECONDS")
    flag = partial(add, action="store_true")
    add(
        "--devices",
        type=values.several_devices,
        action="extend",
        help="counts, or a mesh such as dp=2,tp=2; may be repeated (default: 2,3,4)",
    )
    count("--runs", help="for each value of --devices (default: 200, or 10000 if exhaustive)")
    add("--seed", type=values.seed, default=0, metavar="N", help="fix the schedules (default: 0)")
    flag("--exhaustive", help="try every outcome of matching, and say if none is left")
    add(
        "--sends",
        choices=get_args(Sends),
        default="both",
        help="whether a send waits for its recv (default: both in turn)",
    )
    add(
        "--faults",
        type=values.seed,
        metavar="N",
        nargs="?",
        const=1,
        default=0,
        help="also inject a failure at each call in turn, and with 2 at each pair of calls",
    )
    add(
        "--preempt",
        choices=("calls", "lines"),
        default="calls",
        help="switch devices at the library's calls (the default), or between lines too",
    )
    flag("--same-across-devices", help="the result must be close to the one on one device")
    flag("--compare-output", help="with --mpi4py, each rank must print the same in every run")
    seconds("--duration", help="begin no run after this time")
    count("--max-switches", default=1_000_000, help="more in a run is a hang (default: 1000000)")
    seconds("--max-seconds", default=10.0, help="a longer run is a hang (default: 10)")
    count("--jobs", default=1, help="share the runs among processes (default: 1)")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--replay", metavar="TOKEN", help="run one failure again, with the program's output")
    mode("--real", action="store_true", help="disturb real threads instead, and watch for leaks")
    add("--json", action="store_true", help="print the report as JSON")
    add("--junit", metavar="FILE", help="also write the report as JUnit XML")


def spell_out(words: list[str]) -> list[str]:
    """Give a bare `--faults` its count, or argparse would take the program that follows for it."""
    return [
        "--faults=1" if word == "--faults" and not re.fullmatch(r"[-+]?[\d.,]+", after) else word
        for word, after in zip(words, [*words[1:], ""], strict=True)
    ]


def perform(options: argparse.Namespace) -> None:
    """Search or replay, and report."""
    _check_for_mpi4py(options)
    began, junit = time.monotonic(), _junit_path(options.junit)
    with outputs.json_output() if options.json else contextlib.nullcontext(sys.stdout) as output:
        report, interrupted = _search(options) if options.replay is None else _replay(options)
        report = replace(report, seconds=time.monotonic() - began)
        status = Status.OK if report.ok else Status.FAILED
        status = Status.INTERRUPTED if interrupted else status
        if options.replay is not None:
            threading.Thread(target=_ensure_exit, args=(status,), daemon=True).start()
        if isinstance(output, io.TextIOWrapper):
            output.reconfigure(errors="backslashreplace")
        show = findings.as_json if options.json else findings.as_text
        try:
            print(printable(show(report, interrupted)), file=output, flush=True)
        finally:  # the file is wanted even if nobody reads the output
            if junit:
                _write_junit(junit, findings.as_junit(report, interrupted, options.program))
    if status:
        raise SystemExit(status)


def _check_for_mpi4py(options: argparse.Namespace) -> None:
    if options.compare_output and not options.mpi4py:
        raise UsageError(
            "argument --compare-output: it is for --mpi4py. Other programs are compared by what "
            "they return."
        )
    if options.mpi4py and (
        options.faults or options.preempt != "calls" or options.same_across_devices
    ):
        raise UsageError(
            "--faults, --preempt and --same-across-devices are not for --mpi4py, whose ranks "
            "retry nothing, share nothing and return nothing. Leave them out."
        )


def _search(options: argparse.Namespace) -> tuple[Report, bool]:
    settings = _settings(options)
    count = min(options.jobs, settings.runs)
    launcher, words = _launcher()
    command = shlex.join([*launcher, *words])
    searches = [
        partial(_prepare, options, settings, (index, count), launcher, command)
        for index in range(count)
    ]
    try:
        return jobs.run(
            searches,
            total_runs=settings.total_runs,
            max_silence=options.max_seconds + _SILENCE_SECONDS,
            command=command,
            verbose=options.verbose,
            usage_error=UsageError,
        )
    except jobs.JobError as error:
        print(error, file=sys.stderr)
        raise SystemExit(Status.FAILED) from None


def _settings(options: argparse.Namespace) -> Settings:
    if options.jobs > _MAX_JOBS:
        raise UsageError(f"argument --jobs: at most {_MAX_JOBS}")
    needs_simulator = (
        options.exhaustive
        or options.sends != "both"
        or options.faults
        or options.preempt != "calls"
        or options.same_across_devices
    )
    if options.real and needs_simulator:
        raise UsageError(
            "--exhaustive, --sends, --faults, --preempt and --same-across-devices need the "
            "simulator. Leave out --real."
        )
    if any(isinstance(devices, list) for devices in options.devices or ()):
        raise UsageError("argument --devices: give counts such as 2,3,4 or a mesh, not names")
    try:
        return Settings.checked(
            devices=options.devices or (2, 3, 4),
            runs=options.runs,
            exhaustive=options.exhaustive,
            sends=options.sends,
            seed=options.seed,
            faults=options.faults,
            preempt=options.preempt,
            same_across_devices=options.same_across_devices,
            duration=options.duration,
            max_switches=options.max_switches,
            max_seconds=options.max_seconds,
        )
    except InvalidArgumentError as error:
        raise UsageError(str(error)) from None


def _prepare(
    options: argparse.Namespace,
    settings: Settings,
    share: tuple[int, int],
    launcher: list[str],
    command: str,
) -> jobs.Search:
    """One job's search, made in its own process."""
    program = programs.load(options)
    if options.real:
        return Soak(program, settings, command, share)
    return Exploration(program, settings, _replay_command(options, launcher), share)


def _replay(options: argparse.Namespace) -> tuple[Report, bool]:
    """In this process, where a debugger has the terminal."""
    try:
        tokens.decode(options.replay)
    except InvalidArgumentError as error:
        raise UsageError(f"argument --replay: {error}") from None
    command = _replay_command(options, _launcher()[0])
    program = programs.load(options)
    try:
        failure = reproduce(program, options.replay, command)
    except KeyboardInterrupt:
        return Report(), True
    except FailedPreconditionError as error:
        if stacks.raised_at(error) is not None:
            raise  # the program's own
        raise UsageError(f"argument --replay: {error}") from None
    if failure is None:
        return Report([], ["only this schedule was tried. Search again for others."], 1), False
    return findings.portable(Report([failure], [], 1), options.verbose), False


def _replay_command(options: argparse.Namespace, launcher: list[str]) -> Callable[[str], str]:
    own = ["--", *options.arguments] if options.arguments else []
    flags = ["--mpi4py"] * options.mpi4py + ["--compare-output"] * options.compare_output
    start = [*launcher, "stress", options.program, *flags]
    return lambda token: shlex.join([*start, "--replay", token, *own])


def _launcher() -> tuple[list[str], list[str]]:
    """The words that started this command, which need not be on the PATH, and those after them."""
    script, *words = sys.argv
    if os.path.basename(script) == "__main__.py":
        return sys.orig_argv[: len(sys.orig_argv) - len(words)], words
    name = os.path.basename(script)
    return [name if shutil.which(name) == script else script], words


def _junit_path(text: str | None) -> Path | None:
    if text is None:
        return None
    path = Path(os.path.abspath(text))  # the program may change its directory
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise UsageError(f"argument --junit: {text} is not a file in a folder that exists")
    return path


def _write_junit(path: Path, document: bytes) -> None:
    try:
        path.write_bytes(document)
    except OSError as error:
        raise UsageError(f"argument --junit: cannot write {path}: {error.strerror}") from None


def _ensure_exit(status: Status) -> None:
    """Python waits at exit for the program's threads, and those of a hang never end."""
    threading.main_thread().join()
    time.sleep(_EXIT_SECONDS)
    os._exit(status)
