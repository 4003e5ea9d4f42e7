"""Starting functions in new interpreters, receiving what they send, and ending them."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Generic, Literal, Self, TypeAlias, TypeVar

T = TypeVar("T")
Task: TypeAlias = Callable[[Connection], object]
"""What a child runs. It must pickle, and it reports with `send` on the connection that it gets.

The connection becomes readable after Ctrl-C, which asks for the last message.
"""

_GRACE = 2.0  # seconds for a child to finish after Ctrl-C, or to exit once its pipe has closed


def send(parent: Connection, value: object, *, is_last: bool) -> None:
    """From a child, set its `value`, or its `error` if this is an exception."""
    with contextlib.suppress(ConnectionError):  # the parent has gone, and that ends the child too
        parent.send((value, is_last))


class Child(Generic[T]):
    """One process, and the latest that it has sent."""

    def __init__(self, task: Task) -> None:
        self.value: T | None = None
        self.error: BaseException | None = None
        self.state: Literal["running", "finished", "crash", "hang"] = "running"
        self.heard_at: float | None = None
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_main, args=(task, theirs))
        with theirs:
            self.process.start()

    def read(self) -> None:
        """Wait for one message."""
        message, is_last = self.connection.recv()
        self.heard_at = time.monotonic()
        if isinstance(message, BaseException):
            self.error = message
        else:
            self.value = message
        if is_last:
            self.state = "finished"

    def describe_exit(self) -> str:
        """How a child that crashed has ended."""
        code = self.process.exitcode or 0
        how = f"signal {-code}" if code < 0 else f"status {code}"
        return f"the program ended its process with {how}"


class Supervisor(Generic[T]):
    """Child processes, of which none outlives the `with` block. It belongs to one thread.

    A child that has sent something, and then nothing for `max_silence` seconds, counts as hung.
    """

    def __init__(self, max_silence: float | None = None) -> None:
        self.children: list[Child[T]] = []
        self._max_silence = max_silence

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, KeyboardInterrupt):
                self._let_finish()
        finally:
            for child in self.children:
                child.process.kill()
                child.process.join()
                child.connection.close()

    def start(self, task: Task) -> Child[T]:
        """Run `task` in a new process."""
        self.children.append(Child(task))
        return self.children[-1]

    def receive(self) -> bool:
        """Wait until a child sends, crashes or hangs. If none is running, return `False`."""
        running = self._running()
        if not running:
            return False
        deadlines = {
            child: child.heard_at + self._max_silence
            for child in running
            if child.heard_at is not None and self._max_silence is not None
        }
        timeout = min(deadlines.values()) - time.monotonic() if deadlines else None
        ready = wait([child.connection for child in running], timeout)
        now = time.monotonic()
        for child in running:
            if child.connection in ready:
                try:
                    child.read()
                except (EOFError, ConnectionError):
                    child.process.join(_GRACE)
                    child.state = "crash"
            elif child in deadlines and now >= deadlines[child]:
                child.state = "hang"
        return True

    def _running(self) -> list[Child[T]]:
        return [child for child in self.children if child.state == "running"]

    def _let_finish(self) -> None:
        deadline = time.monotonic() + _GRACE
        for child in self._running():
            # Ctrl-C may have ended a child that was starting, or cut a message in two.
            with contextlib.suppress(Exception):
                child.connection.send(None)
                while child.state == "running" and time.monotonic() < deadline:
                    if child.connection.poll(deadline - time.monotonic()):
                        child.read()
        for child in self.children:
            if child.state != "hang":
                child.process.join(deadline - time.monotonic())


def _main(task: Task, parent: Connection) -> None:
    threading.Thread(target=_end_with_parent, name="parallel-device parent", daemon=True).start()
    task(parent)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
