"""Searches in silent processes of their own, which can be ended whatever the program is doing."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple, TypeAlias

from parallel_device.host.progress import progress_bar
from parallel_device.runtime.failures import stacks
from parallel_device.stress import findings
from parallel_device.stress.exploration import Exploration
from parallel_device.stress.report import Failure, Report
from parallel_device.stress.soak import Soak
from parallel_device.stress.supervisor import Child, Supervisor, send

Search: TypeAlias = Exploration | Soak

_HEARTBEAT_SECONDS = 0.1


class JobError(Exception):
    """The program did not load, or the search itself broke. The message is the traceback."""


class _Update(NamedTuple):
    report: Report
    progress: int


def run(
    searches: Sequence[Callable[[], Search]],
    *,
    total_runs: int,
    max_silence: float,
    command: str,
    verbose: bool,
    usage_error: type[Exception],
) -> tuple[Report, bool]:
    """Run a job for each search. Return their merged report, and whether Ctrl-C cut it short.

    Args:
        searches: picklable functions, each of which loads the program and makes its search.
        total_runs: the length of the progress bar.
        max_silence: a job that sends no heartbeat for so many seconds is a hang.
        command: what repeats the whole search, for a job that crashes or hangs.
        verbose: keep the library's frames in tracebacks.
        usage_error: a job's error of this class is raised as it is, and any other as `JobError`.
    """
    supervisor, shown, interrupted = Supervisor[_Update](max_silence), 0, False
    try:
        with progress_bar("stress", total_runs, shown=True) as advance, supervisor:
            for prepare in searches:
                supervisor.start(partial(_job, prepare, verbose, usage_error))
            while supervisor.receive():
                for job in supervisor.children:
                    if job.error is not None:
                        raise job.error
                done = sum(job.value.progress for job in supervisor.children if job.value)
                advance(done - shown)
                shown = done
    except KeyboardInterrupt:
        interrupted = True
    return findings.merged(list(_reports(supervisor.children, max_silence, command))), interrupted


def _reports(jobs: list[Child[_Update]], max_silence: float, command: str) -> Iterator[Report]:
    """The latest report of each job, and one more if its process was lost."""
    for job in jobs:
        yield job.value.report if job.value else Report()
        if job.state == "crash" or job.state == "hang":
            held = f"compiled code has held the GIL for {max_silence:g} s"
            why = held if job.state == "hang" else job.describe_exit()
            error = findings.ErrorText(why, "", job.state)
            yield Report([Failure(job.state, error, command=command)])


def _job(
    prepare: Callable[[], Search], verbose: bool, usage_error: type[Exception], parent: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the parent too
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    search: Search | None = None  # the main thread writes this and `progress`
    progress = 0
    sending = threading.Lock()  # guards `parent`, and keeps the updates in order

    def advance(done: int) -> None:
        nonlocal progress
        progress += done

    def update(*, is_last: bool, error: Exception | None = None) -> None:
        with sending:
            report = findings.portable(search.report(), verbose) if search else Report()
            send(parent, error or _Update(report, progress), is_last=is_last)

    def heartbeat() -> None:
        try:
            with contextlib.suppress(OSError):
                while not parent.poll(_HEARTBEAT_SECONDS):  # readable after Ctrl-C, or its death
                    update(is_last=False)
                update(is_last=True)
        except Exception as error:
            update(is_last=True, error=JobError(stacks.error_text(error, internals=True)))
        finally:
            os._exit(0)

    threading.Thread(target=heartbeat, name="parallel-device heartbeat", daemon=True).start()
    try:
        search = prepare()
        update(is_last=False)  # from now on, silence counts as a hang
        search.run(advance)
        update(is_last=True)
    except usage_error as error:
        update(is_last=True, error=error)
    except BaseException as error:
        text = stacks.error_text(error, internals=search is not None)
        update(is_last=True, error=JobError(text))
    os._exit(0)  # threads of the program's may never end
