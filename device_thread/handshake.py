"""The rules of StartExecute and Join, for whatever is started and joined."""

import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from device_thread.errors import FailedPreconditionError
from device_thread.gate import Gate

Work = TypeVar("Work")


class Waiter(Protocol):
    """What a start blocks on while other work has the place. A `Gate` is one."""

    def wait(self) -> object:
        """Block until `open`, which may have come already."""

    def open(self) -> None:
        """The place is free. Called under the handshake's lock, perhaps more than once."""


class Handshake(Generic[Work]):
    """Holds the one piece of work that has been started and not yet joined."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()  # guards every field below
        self._work: Work | None = None
        self._starter: threading.Thread | None = None  # the thread that owes the join
        self._waiters: list[Waiter] = []  # of later starts
        self._closed = False

    def start(self, work: Work, behind: Callable[[Work], Waiter] = lambda _: Gate()) -> None:
        """Take the place for `work`. While other work has it, block on `behind(that work)`."""
        while True:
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
                waiter = behind(self._work)
                self._waiters.append(waiter)
            waiter.wait()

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
        for waiter in self._waiters:
            waiter.open()
        self._waiters.clear()
