"""The record of a device's submitted steps, which lets none of their errors go unseen."""

import sys
import threading
from typing import Protocol

from device_thread.errors import CancelledError, brief, precedence, print_unraisable
from parallel_device.runtime.failures import outcomes
from parallel_device.runtime.step import Step

_MAX_LISTED = 5


class Submission(Protocol):
    """The future of a submitted step."""

    step: Step
    owed_to_join: bool  # it came from `start_execute`

    def done(self) -> bool:
        """Whether it has settled or been cancelled."""

    def cancel(self) -> bool:
        """Withdraw the step unless it has begun, and return whether it is withdrawn."""

    def interrupt(self, error: BaseException) -> None:
        """Stop the step because of Ctrl-C in the host."""


class Submissions:
    """The unfinished futures of one device, and the errors that nobody has retrieved."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()  # guards both fields below
        self._unfinished: dict[Submission, None] = {}  # until its callbacks have run too
        # By the error's id: the error, its step's title, and whether a join will raise it.
        self._unseen: dict[int, tuple[BaseException, str, bool]] = {}

    def admit(self, future: Submission) -> bool:
        """Add a future if there is room for it."""
        with self._lock:
            limited = self._limit and not future.owed_to_join
            if limited and sum(not other.done() for other in self._unfinished) >= self._limit:
                return False
            self._unfinished[future] = None
            return True

    def remove(self, future: Submission) -> None:
        """Note that a future has finished."""
        with self._lock:
            self._unfinished.pop(future, None)

    def unfinished(self) -> list[Submission]:
        """The unfinished futures, oldest first."""
        with self._lock:
            return list(self._unfinished)

    def has_unfinished(self) -> bool:
        """Whether any future is still to settle."""
        return any(not future.done() for future in self._unfinished.copy())

    def has_finished(self, future: Submission) -> bool:
        """Whether a future has settled and its callbacks have run."""
        return future not in self._unfinished

    def record(self, error: BaseException, future: Submission) -> None:
        """Keep an error until somebody retrieves it."""
        with self._lock:
            self._unseen[id(error)] = error, future.step.title, future.owed_to_join

    def retrieve(self, error: BaseException) -> None:
        """Note that somebody has been given `error`."""
        with self._lock:
            self._unseen.pop(id(error), None)

    def raise_best(self, *, closing: bool) -> None:
        """Retrieve any unseen errors, and raise the best, with a note that lists the others."""
        __tracebackhide__ = True
        unseen = self._take(closing)
        try:
            if unseen:
                raise _best_of(unseen)
        finally:
            del unseen  # the traceback holds this frame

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


def _best_of(unseen: list[tuple[BaseException, str]]) -> BaseException:
    best = min((error for error, _ in unseen), key=precedence)
    _list_on(best, "Other submitted steps failed too:", unseen)
    return best


def _list_on(error: BaseException, heading: str, unseen: list[tuple[BaseException, str]]) -> None:
    # Causes first, so that symptoms cannot crowd them out of the list.
    ranked = sorted(unseen, key=lambda pair: precedence(pair[0]))
    others = [f"{title}: {brief(other)}" for other, title in ranked if other is not error]
    if others:
        rest = [f"and {len(others) - _MAX_LISTED} more"] if len(others) > _MAX_LISTED else []
        outcomes.add_note(error, "\n  ".join([heading, *others[:_MAX_LISTED], *rest]))
