"""The host's side of one running MPI job."""

import contextlib
import contextvars
import itertools
import math
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

from loguru import logger

from device_thread.errors import (
    DataLossError,
    FailedPreconditionError,
    ParallelDeviceError,
    UnavailableError,
    brief,
)
from parallel_device.mpi.host import launching
from parallel_device.mpi.host.launching import Launch
from parallel_device.mpi.host.surroundings import Survey
from parallel_device.mpi.wire import logs
from parallel_device.mpi.wire.threads import spawn
from parallel_device.rules.topology import Topology

_EXIT_SECONDS = 2.0
_RESTARTED = (
    DataLossError,
    "a tensor, variable or PerDevice was lost in device.restart(). "
    "Load it from a checkpoint, or create it again.",
)
_CLOSED = (
    FailedPreconditionError,
    "the MpiDevice is closed, and its data is gone. Unpack it inside the `with`.",
)
_FORKED = (
    FailedPreconditionError,
    "the MpiDevice was made before a fork, and its workers and their data are the parent's. "
    "Unpack tensors before the fork, or make a new device in this process.",
)


class Conversation:
    """A request to one worker, and its answers. One thread has it."""

    def __init__(self, job: "Job", rank: int, number: int) -> None:
        self.job = job
        self.rank = rank
        self.number = number
        # What the worker prints and logs is handled in the caller's context, by which a notebook
        # knows its cell. The channel's reader has it.
        self.context = contextvars.copy_context()
        self.inbox: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()

    def say(self, kind: str, *content: Any) -> None:
        """Send a message."""
        try:
            self.job.channels[self.rank].send(kind, self.number, *content)
        except OSError as error:
            self.job.lose(self.rank, error)
            raise self.job.error() from None

    def post(self, kind: str, *content: Any) -> None:
        """Send a short message from any thread, without waiting or failing."""
        self.job.channels[self.rank].post(kind, self.number, *content)

    def hear(self) -> tuple[Any, ...]:
        """Wait for a message. The job's end, or a silence of `keep_alive`, ends the wait."""
        message = self.inbox.get()
        if message is None:
            raise self.job.error()
        return message


class Job:
    """The channels to the workers, each with a reading thread. One lost worker ends it all."""

    def __init__(self, launch: Launch, topology: Topology, setup: tuple[Any, ...]) -> None:
        self._topology = topology
        self._keep_alive = launch.keep_alive
        self.survey = Survey()
        self.warned: dict[Any, Any] = {}  # the registry of `warnings`, which guards it
        self._launcher, self.channels = launching.start(launch)
        self.numbers = itertools.count(1)
        # The keys of what each worker can drop. Finalisers add to these atomically.
        self.freed: list[deque[int]] = [deque() for _ in self.channels]
        self._lock = threading.Lock()  # guards the two fields below
        self._conversations: dict[int, Conversation] = {}
        self._end: tuple[type[ParallelDeviceError], str] | None = None
        self._closing = False  # only ever set
        for channel in self.channels:
            channel.socket.settimeout(launch.keep_alive if launch.keep_alive < math.inf else None)
            channel.post("setup", 0, topology, *setup)
        _jobs.add(self)
        self._readers = [spawn(self._read, rank) for rank in range(launch.count)]

    @contextlib.contextmanager
    def conversation(self, rank: int) -> Iterator[Conversation]:
        """Talk to one worker."""
        conversation = Conversation(self, rank, next(self.numbers))
        try:
            with self._lock:
                self.require_alive()
                self._conversations[conversation.number] = conversation
            yield conversation
        finally:
            with self._lock:
                self._conversations.pop(conversation.number, None)

    def take_freed(self, rank: int) -> list[int]:
        """The keys that the worker has yet to be told to drop."""
        keys = []
        with contextlib.suppress(IndexError):
            while True:
                keys.append(self.freed[rank].popleft())
        return keys

    def require_ours(self) -> None:
        """Refuse a forked child."""
        if self._end is _FORKED:
            raise self.error()

    def require_alive(self) -> None:
        """Raise why the job has ended, if it has."""
        if self._end is not None:
            raise self.error()

    def error(self) -> ParallelDeviceError:
        """Why the job has ended."""
        assert self._end is not None
        return self._end[0](self._end[1])

    def lose(self, rank: int, why: Exception) -> None:
        """End the job because a worker cannot be reached."""
        silent = isinstance(why, TimeoutError)
        what = f"was silent for keep_alive={self._keep_alive:g} s" if silent else "has ended"
        if not isinstance(why, OSError):
            what = f"sent what the host could not take ({brief(why)})"
        self.give_up(rank, what)

    def lose_transfer(self, rank: int, why: str) -> None:
        """End the job because a worker failed in a transfer that had been agreed."""
        self.give_up(rank, f"failed with {why} in a transfer, which MPI cannot cancel")

    def give_up(self, rank: int, what: str) -> None:
        """End the job because of what happened to a worker."""
        text = (
            f"lost the MPI job: the worker {self._topology.labels[rank]} {what}. "
            "Call device.restart(), and load a checkpoint."
        )
        if self._finish(UnavailableError, text) and not self._closing:
            logger.warning(text)
            self._shut()
            spawn(self._launcher.end, _EXIT_SECONDS)  # time to say why

    def close(self, *, for_restart: bool = False) -> None:
        """End the workers, and wait for that. What they held is gone."""
        healthy = self._end is None
        end = _RESTARTED if for_restart else _CLOSED
        self._launcher.echo = not healthy
        self._finish(*end)
        self._end = end  # even if it had been lost
        self._shut()
        self._launcher.end(_EXIT_SECONDS if healthy else 0)
        for reader in self._readers:
            reader.join()

    def signal_close(self) -> None:
        """Have the workers exit, by closing their channels. It takes no lock."""
        self._closing = True
        self._launcher.echo = self._end is not None  # only a lost job has something to say
        self._shut()

    def disown(self) -> None:
        """In a forked child: leave the workers to the parent, whose answers it would take."""
        self._lock, self._end = threading.Lock(), _FORKED
        for channel in self.channels:
            channel.disown()

    def _shut(self) -> None:
        for channel in self.channels:
            channel.shut()

    def _finish(self, kind: type[ParallelDeviceError], text: str) -> bool:
        """Note the end and tell everybody who waits, unless somebody was first."""
        with self._lock:
            if self._end is not None:
                return False
            self._end = kind, text
            for conversation in self._conversations.values():
                conversation.inbox.put(None)
            return True

    def _read(self, rank: int) -> None:
        channel = self.channels[rank]
        try:
            while True:
                self._dispatch(rank, *channel.receive())
        except Exception as error:
            self.lose(rank, error)
        finally:
            channel.dispose()

    def _dispatch(self, rank: int, kind: str, number: int, *content: Any) -> None:
        conversation = self._conversations.get(number)
        if kind in _SHOW:
            context = contextvars.Context() if conversation is None else conversation.context
            with contextlib.suppress(Exception):  # a closed stream must not end the job
                context.run(_SHOW[kind], *content)
        elif kind == "alive":
            if self.freed[rank]:
                spawn(self.channels[rank].post, "free", 0, self.take_freed(rank))
        elif conversation is not None:
            conversation.inbox.put((kind, *content))
        elif kind == "broken":
            self.lose_transfer(rank, content[0])


def _print(name: str, text: str) -> None:
    stream = getattr(sys, name)
    stream.write(text)
    stream.flush()


def _after_fork() -> None:
    for job in _jobs:
        job.disown()


_SHOW: dict[str, Callable[..., None]] = {
    "print": _print,
    "log": logs.handle,
    "loguru": logs.handle_loguru,
}
_jobs: weakref.WeakSet[Job] = weakref.WeakSet()  # each adds itself, atomically
os.register_at_fork(after_in_child=_after_fork)
