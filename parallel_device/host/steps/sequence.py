"""The one order in which a device's steps run, whichever threads they come from."""

import threading
from collections import OrderedDict

from device_thread.errors import FailedPreconditionError
from parallel_device.host.steps.request import Request
from parallel_device.host.steps.waiting import Signal


class StepSequence:
    """A queue of requests. The first one has the devices."""

    def __init__(self) -> None:
        self.changed = Signal()
        self._lock = threading.Lock()  # guards every field below
        self._queue: OrderedDict[Request, None] = OrderedDict()
        self._next_id = 0
        self.closed = False

    def enter(self, request: Request) -> bool:
        """Join the queue, and return whether `request` is first at once."""
        with self._lock:
            if self.closed:
                raise closed_error(request.call)
            self._queue[request] = None
            if request.numbered:
                request.step.id = self._next_id
                self._next_id += 1
            return len(self._queue) == 1

    def is_first(self, request: Request) -> bool:
        """Whether `request` is first."""
        return self._first() is request

    def leave(self, request: Request) -> None:
        """Leave the queue and wake whoever is first. If Ctrl-C cuts this short, call it again."""
        with self._lock:
            self._queue.pop(request, None)
            first = next(iter(self._queue)) if self._queue else None
        # Read once: the request clears it when it is done with.
        wake = None if first is None else first.wake
        if wake is not None:
            wake()
        self.changed.notify()

    def close(self) -> None:
        """Let nobody else in."""
        with self._lock:
            self.closed = True

    def is_empty(self) -> bool:
        """Whether no step is running or waiting."""
        return self._first() is None

    def requests(self) -> list[Request]:
        """The running step and the waiting ones, in order."""
        with self._lock:
            return list(self._queue)

    def _first(self) -> Request | None:
        with self._lock:
            return next(iter(self._queue), None)


def closed_error(call: str) -> FailedPreconditionError:
    """The error for a call on a closed device."""
    return FailedPreconditionError(
        f"{call} was called on a ParallelDevice that is closed. "
        "Make the call inside its `with` block, or make a new device."
    )
