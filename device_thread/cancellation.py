"""A cancellation that many threads share."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable

from device_thread import checks
from device_thread.errors import InvalidArgumentError, print_unraisable
from device_thread.gate import Gate

_tokens = itertools.count(1)  # shared, so that one manager's token means nothing to another


class _ThisThread(threading.local):
    cancelling = 0  # how many calls of `start_cancel` it is inside


_this_thread = _ThisThread()


class CancellationManager:
    """Tells everybody who shares it to stop.

    A manager with a `parent` is cancelled when the parent is, never the reverse. The parent does
    not keep it alive, so hold on to a child for as long as you need it.

    >>> manager = CancellationManager()
    >>> token = manager.register(lambda: print("stopping"))
    >>> manager.start_cancel("the user left")
    stopping
    >>> manager.is_cancelled, manager.reason
    (True, 'the user left')
    """

    __slots__ = (
        "__weakref__",
        "_callbacks",
        "_cancelled",
        "_children",
        "_lock",
        "_parent",
        "_reason",
        "_running",
        "_settling",
        "_waiters",
    )

    def __init__(self, parent: CancellationManager | None = None) -> None:
        self._parent = optional_manager(parent, "parent")  # keeps the chain from above alive
        # Guards every field below; `_cancelled` is read without it. A signal handler that cancels
        # may re-enter it.
        self._lock = threading.RLock()
        self._cancelled = False
        self._reason: object = None
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._waiters: list[Gate] = []  # of `wait`
        self._running = False  # cancelled, and the callbacks have yet to finish
        self._settling: list[Gate] = []  # of `deregister`, waiting for them
        # A dead child's entry is popped by the collector, without the lock: that is atomic.
        self._children: dict[int, weakref.ref[CancellationManager]] = {}
        if parent is not None and not parent._adopt(self):
            self._cancelled, self._reason = True, parent._reason

    @property
    def is_cancelled(self) -> bool:
        """True from the first moment of `start_cancel`."""
        return self._cancelled

    @property
    def reason(self) -> object:
        """What the first `start_cancel` was given."""
        return self._reason

    def start_cancel(self, reason: object = None) -> None:
        """Cancel this manager and its descendants, and run their callbacks on this thread.

        Later calls do nothing. A callback's exception is printed, and the rest still run.
        """
        # Everybody is marked before any callback runs, and descendants are told first, so that a
        # slow callback of the caller's cannot hold up the work that it is cancelling.
        family = [self]
        marked = []
        _this_thread.cancelling += 1
        try:
            for manager in family:
                children = manager._mark(reason)
                if children is not None:
                    marked.append(manager)
                    family += children
            interrupts = [error for each in reversed(marked) for error in each._run_callbacks()]
        finally:
            _this_thread.cancelling -= 1
        if interrupts:
            raise interrupts[0]

    def register(self, callback: Callable[[], object]) -> int | None:
        """Have `callback()` run once on cancellation, and return a token for `deregister`.

        If it is too late, return `None` and do not call it.
        """
        checks.function(callback, "callback")
        token = next(_tokens)
        with self._lock:
            if self._cancelled:
                return None
            self._callbacks[token] = callback
            return token

    def try_deregister(self, token: int | None) -> bool:
        """Remove a callback without waiting. True means that it has not run and never will."""
        with self._lock:
            if self._cancelled or token is None:
                return False
            callback = self._callbacks.pop(token, None)  # dropped after the lock: it may finalise
        return callback is not None

    def deregister(self, token: int | None) -> bool:
        """As `try_deregister`, but if it is too late, wait until the callbacks have finished.

        Afterwards it is safe to free what the callback uses. Inside a callback, of any manager,
        it never waits: two callbacks could wait for each other.
        """
        if self.try_deregister(token):
            return True
        finished = Gate()
        with self._lock:
            if not self._running or _this_thread.cancelling:
                return False
            self._settling.append(finished)
        finished.wait()
        return False

    def wait(self, timeout: float | None = None) -> bool:
        """Block until cancelled or for `timeout` seconds, and return `is_cancelled`."""
        seconds = checks.time_limit(timeout, "timeout")
        gate = Gate()
        with self._lock:
            if self._cancelled:
                return True
            self._waiters.append(gate)
        try:
            gate.wait(seconds)
        finally:
            with self._lock:
                self._waiters.remove(gate)
        return self._cancelled

    def __repr__(self) -> str:
        return f"<CancellationManager, {'' if self._cancelled else 'not '}cancelled>"

    def _adopt(self, child: CancellationManager) -> bool:
        """Add a child, unless it is too late."""
        key, children = next(_tokens), self._children
        reference = weakref.ref(child, lambda _: children.pop(key, None))
        with self._lock:
            if not self._cancelled:
                children[key] = reference
            return not self._cancelled

    def _mark(self, reason: object) -> list[CancellationManager] | None:
        """Become cancelled and return the children, or `None` if somebody else was first."""
        with self._lock:
            if self._cancelled:
                return None
            self._reason = reason
            self._cancelled = self._running = True
            for gate in self._waiters:
                gate.open()
            references = self._children.copy().values()
        return [child for reference in references if (child := reference()) is not None]

    def _run_callbacks(self) -> list[BaseException]:
        """Run every callback, and return what must not be swallowed, such as Ctrl-C."""
        interrupts = []
        # Once marked, nobody but the canceller touches the callbacks.
        callbacks, self._callbacks = self._callbacks, {}
        for callback in callbacks.values():
            try:
                callback()
            except Exception as error:
                print_unraisable(error, "ignored in a cancellation callback")
            except BaseException as error:
                interrupts.append(error)
        with self._lock:
            self._running = False
            while self._settling:
                self._settling.pop().open()
        return interrupts


def optional_manager(value: object, name: str) -> CancellationManager | None:
    """Return `value` if it is a manager or `None`, and refuse it otherwise."""
    if value is None or isinstance(value, CancellationManager):
        return value
    raise InvalidArgumentError(
        f"{name} must be a CancellationManager or None, not {checks.shown(value)}"
    )
