"""The future of a submitted step."""

import math
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from operator import attrgetter
from typing import Any, NoReturn

from device_thread.errors import CancelledError, DeadlineExceededError, cancelled_error
from parallel_device.host.steps import waiting
from parallel_device.host.steps.request import Request
from parallel_device.host.steps.sequence import StepSequence
from parallel_device.host.steps.submissions import Submissions
from parallel_device.rules.leaves import DeviceLocal, UnfitLeafError

_FUTURES_GLOBALS = vars(sys.modules[Future.__module__])


class InheritedFailureError(Exception):
    """A future among a step's arguments has failed, so the step fails with the same error."""

    def __init__(self, future: "StepFuture") -> None:
        self.future = future


class _Condition(threading.Condition):
    """`with` goes straight to the lock. Ctrl-C in the inherited methods would leave it held."""

    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


class StepFuture(Future[Any], DeviceLocal):
    """The future of one step. `wait_until(condition, call, seconds)` waits for its device."""

    def __init__(
        self,
        request: Request,
        sequence: StepSequence,
        submissions: Submissions,
        wait_until: Callable[[Callable[[], object], str, float], bool],
    ) -> None:
        super().__init__()
        self._condition = _Condition()
        self._sequence = sequence
        self._submissions = submissions
        self._wait_until = wait_until
        self.step = request.step
        self.owed_to_join = request.call == "start_execute"
        self.link: int | None = None  # the callback that gives up the join if its starter stops
        self._request: Request | None = request  # until it has left the sequence
        self._claimed = False  # guarded by `_condition`: it has begun, or been seen to be cancelled
        self._interrupt: BaseException | None = None  # set before it reaches the step
        super().add_done_callback(lambda _: sequence.changed.notify())

    def run(self) -> None:
        """Perform the step, which is first in the sequence. A repeated call only tidies up."""
        request = self._request
        try:
            if request is not None and self._claim():
                self._settle(request)
        finally:
            self._retire()

    def cancel(self) -> bool:
        # If Ctrl-C cuts this short, `run` finishes the job once the step is first.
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
            return self.outcome()
        finally:
            del self  # the traceback holds this frame, and `self` holds the error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        # `concurrent.futures.wait` peeks at done futures, and nobody has seen an error for that.
        if sys._getframe(1).f_globals is not _FUTURES_GLOBALS:
            self._wait(timeout)
            self._retrieve()
        return self._exception

    def outcome(self) -> Any:
        """Return the result of a future that is done, or raise its error."""
        __tracebackhide__ = True
        try:
            self._retrieve()
            if self._exception is not None:
                raise self._exception
            return self._result
        finally:
            del self  # as in `result`

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        def call(future: Future[Any]) -> None:
            waiting.callbacks.depth += 1
            try:
                fn(future)
            finally:
                waiting.callbacks.depth -= 1

        super().add_done_callback(call)

    def as_argument(self) -> Any:
        """The result, for a later step, which begins only after this one has settled."""
        if self.cancelled():
            raise CancelledError(f"{self.step.title}, whose future is an argument, was cancelled")
        if self._exception is not None:
            raise InheritedFailureError(self)
        return self._result

    def _here(self) -> NoReturn:
        raise UnfitLeafError("is a future, which only a step takes. Pass its .result().")

    def _wait(self, timeout: float | None) -> None:
        waiting.cancellation_point("Future.result")
        seconds = math.inf if timeout is None else timeout
        if not self.done() and not self._wait_until(self.done, "Future.result", seconds):
            raise DeadlineExceededError(f"{self.step.title} has not finished after {timeout:g} s")
        waiting.unwind_if_stopped("Future.result")  # our own stop may be what ended the step

    def _retrieve(self) -> None:
        """Count the error, if any, as seen. A cancelled future has neither result nor error."""
        if self.cancelled():
            raise cancelled_error(self.step.title, None)
        if self._exception is not None:
            self._submissions.retrieve(self._exception)

    def _claim(self) -> bool:
        """Return True once, if the step may run."""
        with self._condition:
            first, self._claimed = not self._claimed, True
            return first and self.set_running_or_notify_cancel()

    def _settle(self, request: Request) -> None:
        try:
            result = request.perform()
        except InheritedFailureError as inherited:
            error = inherited.future._exception  # which is on record already
        except BaseException as raised:
            error = self._recorded(_detached(raised, request))
        else:
            self.set_result(result)
            return
        # Outside the handlers, or the error would be the context of whatever a callback raises.
        self.set_exception(error)

    def _recorded(self, error: BaseException) -> BaseException:
        """This future's error, given its step's. Somebody must see it, unless it is a symptom."""
        if error is self._interrupt:
            return cancelled_error(self.step.title, type(error).__name__)
        # A cancellation that was passed down is a symptom of what the outer step reports.
        outer = self.step.enclosing
        passed_down = outer is not None and outer.step.must_unwind
        if not (passed_down and isinstance(error, CancelledError)):
            self._submissions.record(error, self)
        return error

    def _retire(self) -> None:
        request = self._request
        if request is not None:
            request.step.dispose()
            self._submissions.remove(self)
            self._sequence.leave(request)
            self._request = self._interrupt = request.wake = None


def _detached(error: BaseException, request: Request) -> BaseException:
    """`error` without the frames of the thread that performed `request`, which hold its future."""
    if request.stopped:
        settle = error.__traceback__
        perform = settle and settle.tb_next
        return BaseException.with_traceback(error, perform and perform.tb_next)  # the device's part
    # It arose on this thread. So did a hidden context, whose frames hold ours as their callers.
    if error.__suppress_context__:
        error.__context__ = None
    return error.with_traceback(None)
