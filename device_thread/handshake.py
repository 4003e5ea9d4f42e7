"""The rules of StartExecute and Join, for whatever is started and joined."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from device_thread.errors import FailedPreconditionError
from device_thread.gate import Gate

Work = TypeVar("Work")


class Handshake(Generic[Work]):
    """Holds the one piece of work that has been started and not yet joined."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()  # guards every field below
        self._work: Work | None = None
        self._starter: threading.Thread | None = None  # the thread that owes the join
        self._waiters: list[Gate] = []  # of later starts
        self._closed = False

    def start(self, work: Work, wait: Callable[[Gate], object] = Gate.wait) -> None:
        """Take the place for `work`, blocking in `wait` while other work has it."""
        while True:
            vacated = Gate()
            with self._lock:
                if self._closed:
                    raise FailedPreconditionError(f"{self._name} is closed. Make a new one.")
                if self._work is None:
                    self._starter, self._work = threading.current_thread(), work
                    return
                if self._starter is threading.current_thread():
                    raise FailedPreconditionError(
                        f"start_execute was called twice on {self._name} without a join, and "
                        "would wait for ever. Call join() first."
                    )
                self._waiters.append(vacated)
            wait(vacated)

    @property
    def work(self) -> Work | None:
        """The work that awaits its join, if any."""
        return self._work

    def started(self) -> Work:
        """Return the work to join."""
        work = self._work
        if work is None:
            raise self.nothing_to_join()
        return work

    def finish(self, work: Work) -> bool:
        """Free the place. Return False if `work` does not have it: somebody else joined it."""
        with self._lock:
            if self._work is not work:
                return False
            self._wake()
            self._work = None
            return True

    def close(self) -> None:
        """Refuse all further starts, those that are waiting too."""
        with self._lock:
            self._closed = True
            self._wake()

    def nothing_to_join(self) -> FailedPreconditionError:
        """The error for a join without a start of its own."""
        return FailedPreconditionError(
            f"there is nothing to join on {self._name}. Each start_execute is joined exactly once."
        )

    def _wake(self) -> None:
        for gate in self._waiters:
            gate.open()
        self._waiters.clear()
