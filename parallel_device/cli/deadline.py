"""A time limit on the whole process, whatever it is stuck in.

It has three stages, each for what the one before cannot reach:

1. `DeadlineExceededError` is raised in the host, so devices are cancelled and `finally` runs.
2. If the process lives on, a thread prints the error and exits. The host may have caught it, or
   be in compiled code, or be waiting at exit for a thread of the program's.
3. If no Python can run, because compiled code holds the GIL, `faulthandler` does the same.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from parallel_device import DeadlineExceededError, outcomes
from parallel_device.cli import failures
from parallel_device.cli.failures import Status
from parallel_device.runtime.failures import stacks

_STAGE_SECONDS = 2.0


@contextlib.contextmanager
def time_limit(
    seconds: float | None, before_exit: Callable[[BaseException], object] = lambda error: None
) -> Iterator[None]:
    """Limit the block, and the exit that follows it, to `seconds`. For the main thread only.

    The second stage skips all clean-up but `before_exit`, which its thread calls with the error.
    """
    if seconds is None:
        yield
        return
    watchdog = _Watchdog(seconds, before_exit)
    try:
        try:
            yield
        finally:
            watchdog.may_raise = False
    except SystemExit:
        if not watchdog.expired:
            raise
    except BaseException as error:
        if error is not watchdog.error:
            raise
    if watchdog.expired:  # even if the program caught the error
        raise watchdog.explained()


class _Watchdog:
    def __init__(self, seconds: float, before_exit: Callable[[BaseException], object]) -> None:
        self._before_exit = before_exit
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self.error = DeadlineExceededError(
            f"the program did not finish within --timeout {seconds:g} s"
        )
        self.may_raise = True  # belongs to the main thread, which also runs the signal handler
        self.expired = False  # set by the watching thread, after the two fields below
        self._host_stack = traceback.StackSummary()
        self._device_stacks: list[str] = []
        self._reported = threading.Lock()  # whoever takes it reports the error, and keeps it

        if sys.platform != "win32":
            signal.signal(signal.SIGALRM, self._raise)
            # A child inherits the timer without its thread, and would wait for that at exit.
            os.register_at_fork(
                before=faulthandler.cancel_dump_traceback_later, after_in_parent=self._set_timer
            )
        self._set_timer()
        threading.Thread(target=self._watch, name="parallel-device timeout", daemon=True).start()

    def explained(self) -> DeadlineExceededError:
        """The error, with the devices' stacks unless the step that it stopped has added them."""
        if self._reported.acquire(blocking=False) and not outcomes(self.error):
            for note in self._device_stacks:
                self.error.add_note(note)
        return self.error

    def _set_timer(self) -> None:
        left = max(self._deadline - time.monotonic(), 0) + 2 * _STAGE_SECONDS
        faulthandler.dump_traceback_later(left, exit=True, file=2)

    def _raise(self, number: int, frame: FrameType | None) -> None:
        if self.expired and self.may_raise:
            raise self.error

    def _watch(self) -> None:
        time.sleep(self._seconds)
        self._note_stacks()
        self.expired = True
        # The program may have taken the signal for itself.
        if sys.platform != "win32" and signal.getsignal(signal.SIGALRM) == self._raise:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)
        time.sleep(_STAGE_SECONDS)
        try:
            if not self._reported.locked():
                host = "".join(self._host_stack.format()).rstrip()
                self.error.add_note(f"Stack of the host (most recent call last):\n{host}")
                failures.show(self.explained())
            failures.flush_output()
            self._before_exit(self.error)
        finally:
            os._exit(Status.FAILED)

    def _note_stacks(self) -> None:
        main = stacks.innermost().get(threading.main_thread().ident or 0)
        host = traceback.StackSummary.extract(stacks.walk(main))
        host.reverse()
        ours = (index for index, frame in enumerate(host) if stacks.is_ours(frame.filename))
        del host[: next(ours, 0)]  # whatever launched the command
        self._host_stack = stacks.users_frames(host)
        self._device_stacks = stacks.by_thread_name()
