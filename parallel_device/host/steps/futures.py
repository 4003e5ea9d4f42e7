"""Futures for submitted steps, and the submissions that lets none of their errors go unseen."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

from device_thread.errors import (
    CancelledError,
    DeadlineExceededError,
    brief,
    cancelled_error,
    precedence,
    print_unraisable,
)
from parallel_device.host.steps import waiting
from parallel_device.host.steps.request import Request, deliver
from parallel_device.rules.leaves import PerDevice, UnfitLeafError
from parallel_device.runtime.failures import outcomes

if TYPE_CHECKING:
    from parallel_device.host.steps.runner import Runner

_MAX_LISTED = 5
_FUTURES_GLOBALS = vars(sys.modules[Future.__module__])


class InheritedFailureError(Exception):
    """A future among a step's arguments has failed, so the step fails with the same error."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class _Condition(threading.Condition):
    """`with` goes straight to the lock. Ctrl-C in the inherited methods would leave it held."""

    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


class StepFuture(Future[Any], PerDevice):
    """The future of one step."""

    def __init__(self, runner: Runner, request: Request) -> None:
        super().__init__()
        self._condition = _Condition()
        self.runner = runner
        self.step = request.step
        self.owed_to_join = request.call == "start_execute"
        self.link: int | None = None  # the callback that gives up the join if its starter stops
        self._request: Request | None = request  # until it has left the sequence
        self._claimed = False  # guarded by `_condition`: it has begun, or been seen to be cancelled
        self._interrupt: BaseException | None = None  # set before it reaches the step
        super().add_done_callback(lambda _: runner.sequence.changed.notify())

    def run(self) -> None:
        """Perform the step, whose turn has come. A repeated call only tidies up."""
        request = self._request
        try:
            if request is not None and self._claim():
                self._settle(request)
        finally:
            self._retire()

    def cancel(self) -> bool:
        # If Ctrl-C cuts this short, `run` finishes the job when the step's turn comes.
        try:
            return super().cancel()
        finally:
            if self.cancelled():
                self._claim()  # or `wait` and `as_completed` would never hear
                self._retire()

    def interrupt(self, error: BaseException) -> None:
        """Stop the step because of Ctrl-C in the host, which gets the step's report."""
        if not self.cancel() and not self.done():
            self._interrupt = error
            self.step.interrupt(error)

    def result(self, timeout: float | None = None) -> Any:
        __tracebackhide__ = True
        try:
            self._wait(timeout)
            return deliver(self.take_outcome())
        finally:
            del self  # the traceback holds this frame, and `self` holds the error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        # `concurrent.futures.wait` peeks at done futures, and nobody has seen an error for that.
        if sys._getframe(1).f_globals is not _FUTURES_GLOBALS:
            self._wait(timeout)
            self.take_outcome()
        return self._exception

    def take_outcome(self) -> list[Any]:
        """The `[result, error]` of a future that is done. Its error now counts as seen."""
        if self.cancelled():
            raise cancelled_error(self.step.title, None)
        if self._exception is not None:
            self.runner.submissions.retrieve(self._exception)
        return [self._result, self._exception]

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        def call(future: Future[Any]) -> None:
            waiting.callbacks.depth += 1
            try:
                fn(future)
            finally:
                waiting.callbacks.depth -= 1

        super().add_done_callback(call)

    def as_argument(self) -> Any:
        """The result, for a later step, whose turn comes only after this one has settled."""
        if self.cancelled():
            raise CancelledError(f"{self.step.title}, whose future is an argument, was cancelled")
        if self._exception is not None:
            raise InheritedFailureError(self._exception)
        return self._result

    def _here(self) -> NoReturn:
        raise UnfitLeafError("is a future, which only a step takes. Pass its .result().")

    def _wait(self, timeout: float | None) -> None:
        waiting.cancellation_point("Future.result")
        seconds = math.inf if timeout is None else timeout
        if not self.done() and not self.runner.wait_until(self.done, "Future.result", seconds):
            raise DeadlineExceededError(f"{self.step.title} has not finished after {timeout:g} s")
        waiting.unwind_if_stopped("Future.result")  # our own stop may be what ended the step

    def _claim(self) -> bool:
        """Return True once, if the step may run."""
        with self._condition:
            first, self._claimed = not self._claimed, True
            return first and self.set_running_or_notify_cancel()

    def _settle(self, request: Request) -> None:
        try:
            result, error = request.perform()
        except InheritedFailureError as inherited:
            self.set_exception(inherited.error)  # the submissions knows of it already
            return
        except BaseException as raised:
            # Its traceback has only our own frames, which hold this future. So has a hidden
            # context's, through their callers.
            if raised.__suppress_context__:
                raised.__context__ = None
            result, error = None, raised.with_traceback(None)
        if error is None:
            self.set_result(result)
        elif error is self._interrupt:
            self.set_exception(cancelled_error(self.step.title, type(error).__name__))
        else:
            # A cancellation that was passed down is a symptom of what the outer step reports.
            outer = self.step.enclosing
            passed_down = outer is not None and outer.step.cancellation.is_cancelled
            if not (passed_down and isinstance(error, CancelledError)):
                self.runner.submissions.record(error, self)
            self.set_exception(error)

    def _retire(self) -> None:
        request = self._request
        if request is not None:
            request.step.dispose()
            self.runner.submissions.remove(self)
            self.runner.sequence.leave(request)
            self._request = self._interrupt = request.wake = None


class Submissions:
    """The unfinished futures of one device, and the errors that nobody has retrieved."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()  # guards both fields below
        self._unfinished: dict[StepFuture, None] = {}  # until its callbacks have run too
        # By the error's id: the error, its step's title, and whether a join will raise it.
        self._unseen: dict[int, tuple[BaseException, str, bool]] = {}

    def admit(self, future: StepFuture) -> bool:
        """Add a future if there is room for it."""
        with self._lock:
            limited = self._limit and not future.owed_to_join
            if limited and sum(not other.done() for other in self._unfinished) >= self._limit:
                return False
            self._unfinished[future] = None
            return True

    def remove(self, future: StepFuture) -> None:
        """Note that a future has finished."""
        with self._lock:
            self._unfinished.pop(future, None)

    def unfinished(self) -> list[StepFuture]:
        """The unfinished futures, oldest first."""
        with self._lock:
            return list(self._unfinished)

    def has_unfinished(self) -> bool:
        """Whether any future is still to settle."""
        return any(not future.done() for future in self._unfinished.copy())

    def has_finished(self, future: StepFuture) -> bool:
        """Whether a future has settled and its callbacks have run."""
        return future not in self._unfinished

    def record(self, error: BaseException, future: StepFuture) -> None:
        """Keep an error until somebody retrieves it."""
        with self._lock:
            self._unseen[id(error)] = error, future.step.title, future.owed_to_join

    def retrieve(self, error: BaseException | None) -> None:
        """Note that somebody has been given `error`."""
        with self._lock:
            self._unseen.pop(id(error), None)

    def take_best(self, *, closing: bool) -> BaseException | None:
        """Retrieve all unseen errors, and return the best, with a note that lists the others."""
        unseen = self._take(closing)
        if not unseen:
            return None
        best = min((error for error, _ in unseen), key=precedence)
        _list_on(best, "Other submitted steps failed too:", unseen)
        return best

    def note_unseen(self, because: BaseException) -> None:
        """Retrieve all unseen errors, and list them on the error that is closing the device."""
        causes = [pair for pair in self._take(True) if not isinstance(pair[0], CancelledError)]
        _list_on(because, "A submitted step had failed too:", causes)

    def print_unseen(self) -> None:
        """The last resort, for a device that is dropped or left open at exit. It takes no lock."""
        for error, title, _ in self._unseen.copy().values():
            print_unraisable(error, f"in {title}, which nobody retrieved")
        self._unseen.clear()
        if self.has_unfinished():
            print(
                "parallel-device: exiting while submitted steps are unfinished. "
                "Call close() or async_wait() to wait for them.",
                file=sys.stderr,
            )

    def _take(self, closing: bool) -> list[tuple[BaseException, str]]:
        with self._lock:
            keys = [key for key, (_, _, owed) in self._unseen.items() if closing or not owed]
            return [self._unseen.pop(key)[:2] for key in keys]


def _list_on(error: BaseException, heading: str, unseen: list[tuple[BaseException, str]]) -> None:
    # Causes first, so that symptoms cannot crowd them out of the list.
    ranked = sorted(unseen, key=lambda pair: precedence(pair[0]))
    others = [f"{title}: {brief(other)}" for other, title in ranked if other is not error]
    if others:
        rest = [f"and {len(others) - _MAX_LISTED} more"] if len(others) > _MAX_LISTED else []
        outcomes.add_note(error, "\n  ".join([heading, *others[:_MAX_LISTED], *rest]))
