"""A rank's only way to the others: it asks its device, and waits for the answer."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

from ._failures import record_of
from ._uncovered import refusal
from ._wire import Channel, Place

_HERE = os.path.dirname(__file__) + os.sep
_CHARGED_MISSES = 100
_IDLE_SECONDS = 1e-4  # between two polls, which is too little to be work


class Link:
    """The fields are set by `open`, before the script runs, unless a comment says otherwise."""

    _channel: Channel

    def __init__(self) -> None:
        self.job: dict[str, Any] = {}
        self.is_strict = False  # the program is held to the standard
        self.is_simulated = False
        self.is_forked = False  # this is a child of the rank, which may make no calls
        self._refused: dict[str, Any] | None = None  # any thread may set it, atomically
        self.has_missed = False  # set by a simulated poll in vain, and cleared by a sleep
        self._lock = threading.Lock()  # guards the channel and the fields below
        self._is_over = False
        self._cpu = self._cpu_mark = 0.0  # the script's own CPU time, if it is simulated
        self._misses = 0  # and its polls in vain in a row

    def open(self, descriptor: int) -> None:
        """Wait until the device says what to run."""
        self._channel, self._streams = Channel(descriptor), (sys.stdout, sys.stderr)
        try:
            self.job = self._channel.receive()
        except ConnectionError:
            os._exit(1)
        self.is_strict, self.is_simulated = self.job["is_strict"], self.job["is_simulated"]
        self._cpu_mark = time.process_time()
        os.register_at_fork(after_in_child=self._disown)

    @property
    def is_free(self) -> bool:
        """Whether `ask` would be answered."""
        return not (self.is_forked or self._is_over or self._lock.locked())

    def ask(self, verb: str, *arguments: Any, call: str = "") -> Any:
        """Have the device do `verb`, on behalf of the script's `call`, such as "Barrier()"."""
        if self.is_forked:
            raise refusal(f"{call or verb} in a process that a rank has forked")
        if not self._lock.acquire(blocking=False):
            raise self._overlap(call or verb)
        try:
            if self._is_over:
                os._exit(1)
            if self.is_simulated:
                self._note_cpu_time()
            if self._refused is not None:
                verb, arguments, self._is_over = "fail", (self._refused,), True
            for stream in self._streams:  # or the end of the run could lose what they hold
                with contextlib.suppress(ValueError):  # it is closed
                    stream.flush()
            caller = call, calling_place(), self._cpu, threading.active_count()
            self._channel.send((verb, arguments, *caller))
            answer = self._channel.receive()
            if self.is_simulated:
                self._note_answer(verb, answer)
            if self._is_over:
                os._exit(1)
            return answer
        except ConnectionError:  # the run is over
            os._exit(1)
        except BaseException as error:  # from a signal handler. The device is still in the call
            self.give_up(error, f"in the middle of {call or verb}")
        finally:
            self._lock.release()

    def fail(self, record: dict[str, Any]) -> None:
        """Report the script's exception. The rank may clean up, until it makes another call."""
        self.ask("fail", record)
        self._is_over = True

    def give_up(self, error: BaseException, when: str) -> NoReturn:
        """The device cannot be told of `error`. A crash ends the run all the same."""
        traceback.print_exception(error)
        print(f"That was raised {when}, so the rank is ended.", file=sys.stderr, flush=True)
        signal.raise_signal(signal.SIGKILL)
        raise error

    def _note_cpu_time(self) -> None:
        """A loop that only polls is not charged for ever, so that a simulator takes it to wait."""
        used = time.process_time() - self._cpu_mark
        if self._misses < _CHARGED_MISSES or used > _IDLE_SECONDS:
            self._cpu += used

    def _note_answer(self, verb: str, answer: Any) -> None:
        if verb not in ("now", "sleep"):
            self.has_missed = verb in ("probe", "test") and not answer
            self._misses = self._misses + 1 if self.has_missed else 0
        self._cpu_mark = time.process_time()

    def _overlap(self, call: str) -> NotImplementedError:
        """It also fails the next call, since an error in a thread would not end the script."""
        error = refusal(f"THREAD_MULTIPLE, which {call} during another thread's call needs,")
        frames = [(x.filename, x.lineno, x.name) for x in traceback.extract_stack()]
        self._refused = record_of(error) | {"frames": frames}
        return error

    def _disown(self) -> None:
        if not self.is_forked:
            self.is_forked = True
            os.close(self._channel.descriptor)


def calling_place() -> Place | None:
    """The script's line that has led here."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_HERE):
        if frame.f_back is None or frame.f_code.co_filename.endswith("_script.py"):
            return None
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


link = Link()
