"""Searches in silent processes of their own, which can be ended whatever the program is doing."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple, TypeAlias

from parallel_device.cli.failures import UsageError
from parallel_device.cli.findings import Findings, Found
from parallel_device.runtime.failures import stacks

_BEAT = 0.1  # seconds between a job's reports
_LAST_WORD = 2.0  # seconds for its last report after Ctrl-C


class Search(NamedTuple):
    """`run` takes the function that counts progress. Another thread calls `findings` meanwhile."""

    run: Callable[[Callable[[int], None]], None]
    findings: Callable[[], Findings]


class JobError(Exception):
    """The program did not load, or the search itself broke. The message is the traceback."""


class _News(NamedTuple):
    findings: Findings
    progress: int
    is_last: bool


@dataclass
class _Job:
    process: BaseProcess
    news: _News = field(default_factory=lambda: _News(Findings(), 0, False))
    heard_at: float | None = None


Prepare: TypeAlias = Callable[[], Search]


class Jobs:
    """A process for each picklable function. A loss is reported with `command`, to try again."""

    def __init__(self, searches: Sequence[Prepare], max_silence: float, command: str) -> None:
        self._searches = searches
        self._max_silence = max_silence
        self._command = command
        self._jobs: dict[Connection, _Job] = {}

    def findings(self) -> list[Findings]:
        """The latest of each job."""
        return [job.news.findings for job in self._jobs.values()]

    def run(self, advance: Callable[[int], None]) -> None:
        """Run them all. No process outlives this call, and `findings` is good after Ctrl-C too."""
        context = multiprocessing.get_context("spawn")
        try:
            for prepare in self._searches:
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(prepare, theirs))
                process.start()
                self._jobs[ours] = _Job(process)
                theirs.close()
            while self._running():
                self._listen(advance)
        except KeyboardInterrupt:
            self._hear_last_words()
            raise
        finally:
            for connection, job in self._jobs.items():
                job.process.kill()
                job.process.join()
                connection.close()

    def _running(self) -> list[Connection]:
        return [connection for connection, job in self._jobs.items() if not job.news.is_last]

    def _listen(self, advance: Callable[[int], None]) -> None:
        running = self._running()
        ready = wait(running, _BEAT)
        for connection in running:
            job = self._jobs[connection]
            if connection in ready:
                self._receive(connection, advance)
            elif job.heard_at and time.monotonic() - job.heard_at > self._max_silence:
                why = f"compiled code has held the GIL for {self._max_silence:g} s"
                self._lose(job, "hang", why)

    def _receive(self, connection: Connection, advance: Callable[[int], None]) -> None:
        job = self._jobs[connection]
        try:
            news: _News | Exception = connection.recv()
        except (EOFError, ConnectionError):
            job.process.join(_LAST_WORD)
            code = job.process.exitcode or 0
            how = f"signal {-code}" if code < 0 else f"status {code}"
            self._lose(job, "crash", f"the program ended its process with {how}")
            return
        if isinstance(news, Exception):
            raise news
        advance(news.progress - job.news.progress)
        job.news, job.heard_at = news, time.monotonic()

    def _lose(self, job: _Job, kind: str, why: str) -> None:
        text = f"{kind}: {why}\nThere is no token. Search again with: {self._command}"
        found, before = Found(kind, None, why, text, self._command, kind), job.news.findings
        job.news = _News(replace(before, failures=[*before.failures, found]), 0, True)

    def _hear_last_words(self) -> None:
        deadline = time.monotonic() + _LAST_WORD
        for connection in self._running():
            job = self._jobs[connection]
            # Ctrl-C may have ended a job that was starting, or cut a message in two.
            with contextlib.suppress(Exception):
                connection.send(None)
                while not job.news.is_last and connection.poll(deadline - time.monotonic()):
                    if isinstance(news := connection.recv(), _News):
                        job.news = news


def _serve(prepare: Prepare, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the parent too
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    search: Search | None = None  # the main thread writes this and `progress`
    progress = 0
    sending = threading.Lock()

    def advance(done: int) -> None:
        nonlocal progress
        progress += done

    def tell(is_last: bool, error: Exception | None = None) -> None:
        with sending:
            findings = search.findings() if search else Findings()
            parent.send(error or _News(findings, progress, is_last))

    def keep_telling() -> None:
        try:
            with contextlib.suppress(OSError):
                while not parent.poll(_BEAT):  # the parent speaks to stop us, or has died
                    tell(False)
                tell(True)
        except Exception as error:
            tell(True, JobError(stacks.error_text(error, internals=True)))
        finally:
            os._exit(0)

    threading.Thread(target=keep_telling, name="parallel-device news", daemon=True).start()
    try:
        search = prepare()
        tell(False)  # from now on, silence counts as a hang
        search.run(advance)
        tell(True)
    except UsageError as error:
        tell(True, error)
    except BaseException as error:
        tell(True, JobError(stacks.error_text(error, internals=search is not None)))
    os._exit(0)  # threads of the program's may never end
