"""Who polls the network, and how often. MPI moves data only while somebody is calling it.

A device that waits polls for itself. While it computes, a thread in the background takes over.
That thread also takes in, now and then, packets that nobody waits for. They fill buffers of their
sender's MPI, and some 64 of them would hold up all that it sends to other ranks.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from device_thread.errors import Cancelled
from device_thread.gate import Gate
from parallel_device.mpi.peers.network import Network
from parallel_device.mpi.wire.threads import spawn
from parallel_device.rules.cores import allowed_cores, cpu_quota
from parallel_device.rules.mesh import Mesh
from parallel_device.runtime.clock import Clock, Wait
from parallel_device.runtime.operation import Operation

_LINGER_POLLS = 200  # about 100 µs
_SPIN_SECONDS = 0.005  # for so long after the last sign of life, a device polls without a pause
_PAUSE_SHARE = 1 / 16  # of the time since then, which bounds what pausing can add to a wait
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.02
# A poll in the background takes the core from device code, so this holds even in a transfer.
_SHORTEST_PAUSE_IN_BACKGROUND = 0.001
_IDLE_PAUSE = 0.25
_LONGEST_PAUSE_IN_TRANSFER = 0.0005  # or socket buffers would run empty
_WORKING_SECONDS = 0.00005  # MPI tells of no progress within a transfer, but it takes time


class Progress(Clock):
    """The real clock of a rank, on which a device that waits keeps the network going.

    As a context manager it gives one thread the network. An error in the block goes to `on_break`,
    because MPI cannot take back what has been posted, and other ranks count on the rest.
    """

    def __init__(self, mpi: Any, on_break: Callable[[BaseException], NoReturn]) -> None:
        self.network = Network(mpi)
        self._on_break = on_break
        self._is_crowded = _is_crowded(mpi)
        self._lock = threading.Lock()  # guards the network and its listener; a step's comes after
        # A device is polling. It alone writes this, and calls `carry_on` when it has cleared it.
        self._is_attended = False
        self._needed = Gate()  # for the background thread
        spawn(self._poll_in_background)

    def __enter__(self) -> Network:
        self._lock.acquire()
        return self.network

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._lock.release()
        if error is not None and kind is not Cancelled:
            self._on_break(error)

    def catch_up(self) -> bool:
        """Deal with all that has arrived, and return whether there was anything."""
        with self as network:
            had_news = network.drain()
        self.carry_on()
        return had_news

    def linger(self, operation: Operation[Any]) -> None:
        """With the network, poll a little for a blocking call. Most then need no `park`."""
        if not self._is_crowded:
            poll = self.network.poll
            for _ in range(_LINGER_POLLS):
                if operation.done:
                    return
                poll()

    def carry_on(self) -> None:
        """Leave what is unfinished to the background."""
        if self.network.needs_polling():
            self._needed.open()

    def park(self, wait: Wait, seconds: float) -> bool:
        if not wait.operations:
            return super().park(wait, seconds)
        self._is_attended = True
        try:
            self._poll_until(wait.gate, _SPIN_SECONDS)
        finally:
            self._is_attended = False
            self.carry_on()
        return True

    def split(self, mesh: Mesh) -> None:
        """As `Network.split`, while no step is running. Tests give one job mesh after mesh."""
        self._wait_until_settled()
        with self as network:
            network.split(mesh)

    def finish(self) -> None:
        """Settle with the other ranks, which do the same, and keep the network for good."""
        with self as network:
            network.settle(sys.maxsize)
        self._wait_until_settled()
        self._lock.acquire()

    def _wait_until_settled(self) -> None:
        settled = Gate()
        with self as network:
            if not network.unsettled:
                return
            network.on_settled = settled.open
        self._poll_until(settled, 0)

    def _poll_until(self, gate: Gate, spin: float) -> None:
        active = time.monotonic()
        while True:
            pause, active = self._poll(active, spin, _SHORTEST_PAUSE)
            if gate.wait(pause):
                return
            os.sched_yield()  # the host, or another rank, may need this very core

    def _poll_in_background(self) -> None:
        had_news = False
        while True:
            if not self._needed.wait(_LONGEST_PAUSE if had_news else _IDLE_PAUSE):
                had_news = self.catch_up()
                continue
            active = time.monotonic()
            while not self._is_attended and self.network.needs_polling():
                pause, active = self._poll(active, 0, _SHORTEST_PAUSE_IN_BACKGROUND)
                if self._needed.wait(pause):
                    active = time.monotonic()

    def _poll(self, active: float, spin: float, shortest: float) -> tuple[float, float]:
        """Poll once. Return how long to pause, and the new time of the last sign of life."""
        before = time.monotonic()
        with self as network:
            has_news = network.poll()
        now = time.monotonic()
        if has_news:
            return 0, now
        if now - active < spin or (network.transfers and now - before > _WORKING_SECONDS):
            return 0, active
        longest = _LONGEST_PAUSE_IN_TRANSFER if network.transfers else _LONGEST_PAUSE
        return max(min((now - active) * _PAUSE_SHARE, longest), shortest), active


def _is_crowded(mpi: Any) -> bool:
    """Whether this machine has more ranks than they have cores between them."""
    machine = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
    cores = machine.allgather(allowed_cores())
    machine.Free()
    return len(cores) > min(len(set().union(*cores)), cpu_quota() or len(cores))
