"""Taking steps through a device's sequence: at once, or later on a driver thread."""

import math
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from loguru import logger

from device_thread import DeviceThread
from device_thread.errors import (
    Cancelled,
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
)
from device_thread.handshake import Handshake
from device_thread.thread import SHORT_GRACE
from parallel_device.host.steps import starting, waiting
from parallel_device.host.steps.futures import InheritedFailureError, StepFuture
from parallel_device.host.steps.request import Request
from parallel_device.host.steps.sequence import StepSequence, closed_error
from parallel_device.host.steps.submissions import Submissions
from parallel_device.runtime.backend import Backend
from parallel_device.runtime.step import StepConfig, this_thread


class Runner:
    """The moving parts of one `ParallelDevice`. It holds no reference to it."""

    def __init__(self, config: StepConfig, backend: Backend, in_flight_limit: int) -> None:
        self.config = config
        self.backend = backend
        self.sequence = StepSequence()
        self.submissions = Submissions(in_flight_limit)
        self._handshake: Handshake[StepFuture] = Handshake("this ParallelDevice")
        self._pid = os.getpid()
        self._hosts: set[int] = set()  # the threads in `run` or `submit`; each adds itself
        self._driver_lock = threading.Lock()  # guards `_driver`
        self._driver: DeviceThread | None = None  # performs submitted steps; started when needed

    def require_open(self, call: str) -> None:
        """Refuse a device that is closed or belongs to another process."""
        if os.getpid() != self._pid:
            raise _forked_error(call)
        if self.sequence.closed:
            raise closed_error(call)

    def require_drivable(self, call: str) -> None:
        """Refuse a caller that this device's steps would be waiting for."""
        if os.getpid() != self._pid:
            raise _forked_error(call)
        if threading.get_ident() in self._hosts:
            raise FailedPreconditionError(
                f"{call} interrupted another call of this ParallelDevice on the same thread, as a "
                "signal handler does, and could wait for itself. Set a flag in the handler, and "
                "act on it between steps."
            )
        member = this_thread.member
        while member is not None:
            if member.step.config is self.config:
                raise FailedPreconditionError(
                    f"{call} was called on a ParallelDevice from its own device code, on "
                    f"{member.step.topology.labels[member.rank]}, and would wait for itself. "
                    "Call the function directly, or use a second ParallelDevice."
                )
            member = member.step.enclosing

    def run(self, request: Request) -> Any:
        """Perform a step on the calling thread, which has passed `require_drivable`."""
        __tracebackhide__ = True
        try:
            try:
                self._hosts.add(threading.get_ident())
                waiting.require_may_block(request.call)
                if request.step.enclosing is not None:
                    waiting.cancellation_point(request.call)
                if not self.sequence.enter(request):
                    self._wait_to_be_first(request)
                return request.perform()
            finally:
                self._leave(request)
        except InheritedFailureError as inherited:
            failed = inherited.future
        except BaseException as error:
            self._leave(request)  # Ctrl-C may have cut the first attempt short
            request.step.dispose()
            if isinstance(error, CancelledError):
                waiting.unwind_if_stopped(request.call)  # it may have been passed down to us
            raise
        return failed.outcome()  # outside the handler, so that the error keeps its context

    def submit(self, request: Request) -> StepFuture:
        """Queue a step for the driver thread, once there is room. Otherwise as `run`."""
        future = StepFuture(request, self.sequence, self.submissions, self.wait_until)
        try:
            self._hosts.add(threading.get_ident())
            if future.owed_to_join:
                self._start(future, request.call)
            self._wait(partial(self.submissions.admit, future), request.call)
            wake = request.wake = partial(self._post, future)
            self._start_driver(request.call)
            if self.sequence.enter(request):
                wake()
            if future.cancelled():  # by Ctrl-C on another thread, perhaps before it had entered
                self.sequence.leave(request)
            self._hosts.discard(threading.get_ident())
        except BaseException:
            self._hosts.discard(threading.get_ident())
            future.cancel()
            self._finish(future)
            raise
        return future

    def join(self, seconds: float) -> Any:
        """Wait for the step of `start_execute`, and return its result."""
        __tracebackhide__ = True
        return self._joined(seconds).outcome()

    def wait_until(
        self, condition: Callable[[], object], call: str, seconds: float = math.inf
    ) -> bool:
        """Block until this device's progress makes `condition` true.

        Ctrl-C stops the submitted steps, or a stuck one would hold up every later step.
        """
        self.require_drivable(call)
        return self._wait(condition, call, seconds)

    def settle(self, call: str) -> None:
        """Wait for the steps submitted so far, and leave their errors where they are."""
        self.wait_until(self._all_finished(), call)

    def wait_for(self, future: Future[Any]) -> None:
        """Wait until a future is done, for backends on which `submit` does not overlap."""
        if waiting.callbacks.depth:  # there, callbacks run on the host and hold up no step
            self.sequence.changed.wait_until(future.done, None)
        else:
            self.wait_until(future.done, "submit")

    def async_wait(self, seconds: float) -> None:
        """Wait for the steps submitted so far, and raise the best unseen error."""
        __tracebackhide__ = True
        self._begin_blocking("async_wait")
        if not self.wait_until(self._all_finished(), "async_wait", seconds):
            raise DeadlineExceededError(
                f"{len(self.submissions.unfinished())} submitted step(s) are unfinished after "
                f"{seconds:g} s. They go on, and async_wait can be called again."
            )
        waiting.unwind_if_stopped("async_wait")  # our own stop may be what ended the steps
        self.submissions.raise_best(closing=False)

    def close(self, because: BaseException | None = None) -> None:
        """Wait for all steps and end the threads. Given an exception, cancel the steps first."""
        __tracebackhide__ = True
        if os.getpid() != self._pid:
            return
        self.require_drivable("close")
        waiting.require_may_block("close")
        self.sequence.close()
        self._handshake.close()
        if because is not None:
            self._abort(because)
            return
        try:
            self.wait_until(self.sequence.is_empty, "close")
        except BaseException as interrupt:
            self._abort(interrupt)
            raise
        self._end_threads()
        self.submissions.raise_best(closing=True)

    def finalizer(self) -> Callable[[], None]:
        """What signals shutdown, for the collector and for exit. It takes no lock and never waits.

        It must not hold the runner, which holds the device through a result that awaits its join.
        """
        pid, submissions, backend = self._pid, self.submissions, self.backend
        reference = weakref.ref(self)

        def finalize() -> None:
            if os.getpid() == pid:
                submissions.print_unseen()
                if not submissions.has_unfinished():
                    backend.signal_close()
                    if (runner := reference()) is not None:
                        runner._driver = None

        return finalize

    def _wait_to_be_first(self, request: Request) -> None:
        step = request.step
        token = step.on_stop(self.sequence.changed.notify)
        try:
            self._wait(lambda: step.stopped or self.sequence.is_first(request), request.call)
        finally:
            step.remove_on_stop(token)

    def _leave(self, request: Request) -> None:
        self.sequence.leave(request)
        self._hosts.discard(threading.get_ident())

    def _wait(self, condition: Callable[[], object], call: str, seconds: float = math.inf) -> bool:
        try:
            return self.sequence.changed.wait_until(condition, call, seconds)
        except (Cancelled, FailedPreconditionError):
            raise  # from the wait itself: this caller may not go on waiting
        except BaseException as interrupt:  # Ctrl-C, or whatever a signal handler raised
            futures = self.submissions.unfinished()
            for future in reversed(futures):
                future.interrupt(interrupt)
            self.sequence.changed.wait_until(lambda: all(f.done() for f in futures), None)
            raise

    def _start(self, future: StepFuture, call: str) -> None:
        """Take the one place for a step that awaits its join."""
        unjoined = self._handshake.work
        if unjoined and (starter := unjoined.step.enclosing) and starter.step.stopped:
            self._finish(unjoined)  # its canceller may not have got round to it yet
        self._handshake.start(future, partial(starting.waiter_behind, call))
        if (starter := future.step.enclosing) is not None:
            # Device code that is cancelled before its join will never make it.
            future.link = starter.step.on_stop(partial(self._handshake.finish, future))
            if future.link is None:
                waiting.unwind_if_stopped(call)

    def _finish(self, future: StepFuture) -> bool:
        """Free that place. Return False if somebody else was first."""
        if (starter := future.step.enclosing) is not None:
            starter.step.remove_on_stop(future.link)
        return self._handshake.finish(future)

    def _joined(self, seconds: float) -> StepFuture:
        future = self._handshake.work
        self._begin_blocking("join")  # only now, since a stop frees the place for other work
        if future is None:
            raise self._handshake.nothing_to_join()
        try:
            finished = self.wait_until(future.done, "join", seconds)
        except BaseException:
            self._finish(future)  # whatever ended the wait has stopped the step too
            raise
        if not finished:
            raise DeadlineExceededError(
                f"{future.step.title} is still running after {seconds:g} s. "
                "Call join() again to go on waiting."
            )
        is_ours = self._finish(future)
        waiting.unwind_if_stopped("join")  # our own stop frees the place, and cancels the step
        if not is_ours:
            raise self._handshake.nothing_to_join()
        return future

    def _begin_blocking(self, call: str) -> None:
        self.require_drivable(call)
        waiting.require_may_block(call)
        waiting.cancellation_point(call)

    def _all_finished(self) -> Callable[[], bool]:
        """The condition that the futures that are unfinished now have finished."""
        left = self.submissions.unfinished()

        def condition() -> bool:
            while left and self.submissions.has_finished(left[-1]):
                left.pop()
            return not left

        return condition

    def _abort(self, because: BaseException) -> None:
        for future in reversed(self.submissions.unfinished()):
            future.cancel()
        for request in self.sequence.requests():
            request.step.stop(patience=None if isinstance(because, Exception) else SHORT_GRACE)
        self.sequence.changed.wait_until(self.sequence.is_empty, None)
        self._end_threads()
        self.submissions.note_unseen(because)

    def _end_threads(self) -> None:
        self.backend.close()
        with self._driver_lock:
            driver, self._driver = self._driver, None
        if driver is not None:
            driver.close()
        logger.debug("closed {} devices", self.config.topology.size)

    def _start_driver(self, call: str) -> None:
        with self._driver_lock:
            # Checked under the lock, so that no driver starts after `_end_threads` has looked.
            self.require_open(call)
            if self._driver is None:
                self._driver = DeviceThread("parallel-device driver")

    def _post(self, future: StepFuture) -> None:
        with self._driver_lock:
            if self._driver is not None:  # otherwise this is a late repeat of an earlier wake-up
                self._driver.post(future.run)


def _forked_error(call: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{call} was called on a ParallelDevice that was made before a fork, and threads "
        "do not survive one. Make a new ParallelDevice in this process."
    )
