"""One long-lived worker thread."""

from __future__ import annotations

import contextvars
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import TracebackType
from typing import Any, Self

from loguru import logger

from device_thread import checks
from device_thread.cancellation import CancellationManager, optional_manager
from device_thread.errors import (
    Cancelled,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    cancelled_error,
    one_line,
    print_unraisable,
)
from device_thread.gate import WOKEN_AT_ONCE, Gate
from device_thread.handshake import Handshake

SHORT_GRACE = 0.2
"""Seconds that running work gets to unwind when its caller wants control back now."""

Job = Callable[[], object]


class DeviceThread:
    """A named worker thread that runs one function at a time: start it, then join it.

    The thread never keeps the process from exiting, and ends when this object is dropped.

    >>> with DeviceThread("CPU:0") as thread:
    ...     thread.start_execute(pow, 2, 10)
    ...     thread.join()
    1024
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise InvalidArgumentError(f"name must be a string, not {checks.shown(name)}")
        self._name = name
        self._pid = os.getpid()
        self._handshake: Handshake[_Execution] = Handshake(f"device thread {name!r}")
        self._jobs = _Queue()
        # Guards `_closed`, so that no job is queued behind the order to stop. A signal handler
        # may re-enter it.
        self._posting = threading.RLock()
        self._closed = False
        # The worker holds the queue and not `self`, so that `self` can be collected.
        self._thread = threading.Thread(target=self._jobs.serve, name=name, daemon=True)
        self._on_drop = weakref.finalize(self, self._jobs.put, None)
        self._on_drop.atexit = False
        try:
            self._thread.start()
        except RuntimeError as error:
            if not is_refused_start(error):
                raise
            raise UnavailableError(
                f"cannot start a thread for {name}: {error}. "
                "Use fewer devices, or raise the limit on threads (ulimit -u)."
            ) from error
        logger.debug("started thread {}", one_line(name))

    @property
    def name(self) -> str:
        """The name of the thread."""
        return self._name

    def start_execute(
        self, fn: Callable[..., Any], /, *args: Any, cancellation: CancellationManager | None = None
    ) -> None:
        """Start `fn(*args)` in a copy of the caller's context variables, and return at once.

        If `fn` fails, the worker cancels `cancellation`; if that is already cancelled, `fn` does
        not run. While another thread's start is not joined, this one blocks.
        """
        checks.function(fn, "fn")
        self._require_outside("start_execute")
        execution = _Execution(fn, args, optional_manager(cancellation, "cancellation"))
        try:
            self._handshake.start(execution)
            self.post(execution.run)
        except BaseException:
            self._handshake.finish(execution)
            raise

    def join(self, timeout: float | None = None) -> Any:
        """Wait for the started function, and return its result or raise its exception.

        After `timeout` seconds raise `DeadlineExceededError`; the work goes on and can be joined.
        """
        seconds = checks.time_limit(timeout, "timeout")
        self._require_outside("join")
        execution = self._handshake.started()
        if not execution.wait(seconds):
            raise DeadlineExceededError(
                f"device thread {self._name!r} is still running after {seconds:g} s. "
                "Call join() again to go on waiting."
            )
        if not self._handshake.finish(execution):
            raise self._handshake.nothing_to_join()
        return execution.take_result()

    def post(self, job: Job) -> None:
        """Queue `job()` with nobody to join it, for schedulers that gather results themselves."""
        with self._posting:
            if self._closed or not self._on_drop.alive:  # a `__del__` may still hold `self`
                raise FailedPreconditionError(
                    f"device thread {self._name!r} is closed. Make a new one."
                )
            self._jobs.put(job)

    def close(self, timeout: float | None = None) -> None:
        """End the thread once it has done its work, and wait up to `timeout` seconds for that.

        Work that was started can still be joined. Closing again is harmless.
        """
        seconds = checks.time_limit(timeout, "timeout")
        if os.getpid() != self._pid:
            return
        self._handshake.close()
        with self._posting:
            self._closed = True
            self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            Gate.step_aside()
            self._thread.join(None if seconds > threading.TIMEOUT_MAX else seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # An exception must get out even if the work is stuck.
        self.close(None if error is None else SHORT_GRACE)

    def __repr__(self) -> str:
        return f"<DeviceThread {self._name!r}{', closed' if self._closed else ''}>"

    def _require_outside(self, call: str) -> None:
        if os.getpid() != self._pid:
            raise FailedPreconditionError(
                f"device thread {self._name!r} was made before a fork, and threads do not survive "
                "one. Make a new DeviceThread in this process."
            )
        if threading.current_thread() is self._thread:
            raise FailedPreconditionError(
                f"{call} was called on device thread {self._name!r} from that thread, which "
                "would wait for itself. Call the function directly."
            )


def is_refused_start(error: RuntimeError) -> bool:
    """Whether `Thread.start` raised this itself, and not a signal handler that ran inside it."""
    return str(error).startswith(("can't start new thread", "can't create new thread"))


def post_each(threads: Sequence[DeviceThread], jobs: list[Job]) -> None:
    """`post` one job to each thread, for an owner who knows that all are idle and stay open.

    Of many threads, each passes a job on to a later one before it begins its own. That uses up
    the list `jobs`.
    """
    if len(jobs) > WOKEN_AT_ONCE:
        for later in reversed(range(WOKEN_AT_ONCE, len(jobs))):
            earlier = later - WOKEN_AT_ONCE
            jobs[earlier] = partial(_pass_on, threads[later]._jobs, jobs.pop(), jobs[earlier])
    for index, job in enumerate(jobs):
        threads[index]._jobs.put(job)


def _pass_on(queue: _Queue, its_job: Job, own_job: Job) -> None:
    queue.put(its_job)
    own_job()


class _Queue:
    """One worker's jobs, of which `None` is the last. Each use of the deque is atomic."""

    def __init__(self) -> None:
        self._jobs: deque[Job | None] = deque()
        self._posted = Gate()

    def put(self, job: Job | None) -> None:
        try:
            self._jobs.append(job)
            self._posted.open()
        except BaseException:
            self._posted.open()  # Ctrl-C must not leave the job lying
            raise

    def serve(self) -> None:
        while True:
            while not self._jobs:
                self._posted.park()
            if (job := self._jobs.popleft()) is None:
                return
            try:
                job()
            except BaseException as error:
                print_unraisable(error, f"ignored on {threading.current_thread().name}")
            del job  # an idle worker holds no data


class _Execution:
    """One started function. The worker owns the fields until it sets `_finished`."""

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], manager: CancellationManager | None
    ) -> None:
        self._call: list[Any] = [contextvars.copy_context(), fn, *args]
        self._manager = manager
        self._result: Any = None
        self._error: BaseException | None = None
        self._finished = False
        self._gate = Gate()

    def run(self) -> None:
        manager = self._manager
        try:
            if manager is not None and manager.is_cancelled:
                raise Cancelled
            self._result = contextvars.Context.run(*self._call)
        except Cancelled:
            self._error = cancelled_error("the work", manager.reason if manager else None)
        except BaseException as error:
            self._error = error
        try:
            if manager is not None and self._error is not None:
                # Not the error itself: its traceback will hold the frames that hold the manager.
                name = threading.current_thread().name
                manager.start_cancel(f"{name} failed with {type(self._error).__name__}")
        finally:
            # The error's traceback holds this frame, so the frame lets go of all that holds it.
            self._call.clear()
            self._manager = manager = None
            self._finished = True
            self._gate.open()

    def wait(self, seconds: float = math.inf) -> bool:
        if not self._finished:
            self._gate.wait(seconds)
        if self._finished:
            self._gate.open()  # for a second joiner, who must hear that it came too late
        return self._finished

    def take_result(self) -> Any:
        try:
            if self._error is not None:
                raise self._error
            return self._result
        finally:
            self._result = self._error = None
