"""One run of an mpi4py program: its ranks start, their devices serve them, and all end."""

import contextlib
import itertools
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

import parallel_device
from device_thread.errors import (
    Cancelled,
    CancelledError,
    DeadlockError,
    MismatchError,
    ResourceExhaustedError,
    UnavailableError,
)
from parallel_device.compat import errors, process
from parallel_device.compat.agent import Agent
from parallel_device.compat.output import Output
from parallel_device.compat.servers import Servers
from parallel_device.compat.standards import Standards
from parallel_device.host.device import ParallelDevice
from parallel_device.runtime.call import current_member
from parallel_device.runtime.failures import outcomes

_HASH_SEEDS, _HASH_SEEDS_UNDER_STRESS = 2, 4  # each takes a server, which must load NumPy
_CLEAN_UP_SECONDS = 2.0  # for the exit handlers of a rank that has raised, or for ranks' children
_LAST_LINES = 15
_SPARE_DESCRIPTORS = 256


class Run:
    """It belongs to the host, which only waits while the devices use it."""

    def __init__(self, device: ParallelDevice, keeps_output: bool) -> None:
        self._device = device
        self._standards = Standards(device)
        self.stdout = Output("stdout", keeps_output or self._standards.are_strict)
        self._stderr = Output("stderr", self._standards.are_strict)
        self._agents: list[Agent] = []

    def perform(self, servers: Servers, argv: list[str], is_module: bool) -> None:
        """Run the script to its end on every rank, and raise whatever has gone wrong."""
        self._alarm = socket.socketpair()
        with self._alarm[0], self._alarm[1], self._ending():
            self._start(servers, argv, is_module)
            try:
                # `Finalize` ends a rank's step, which makes it a barrier.
                while any(agent.process.status is None for agent in self._agents):
                    self._device.collect(self._serve)
            except (CancelledError, DeadlockError, MismatchError) as symptom:
                self._raise_for_crash()
                self._raise_for_exits(symptom)
                raise
            _let_finish(self._agents)
        if not any(agent.has_imported_mpi for agent in self._agents):
            self._standards.remark(f"{argv[0]} never imported mpi4py.MPI, so its ranks never met")
        if any(agent.has_started_requests for agent in self._agents):
            printed = map(self.stdout.lines, range(len(self._agents)))
            self._standards.look_for_poison(itertools.chain.from_iterable(printed))
        self._standards.warn()
        self._raise_for_exits(None)

    def _start(self, servers: Servers, argv: list[str], is_module: bool) -> None:
        size, is_strict = len(self._device), self._standards.are_strict
        _allow_descriptors(size)
        seeds = min(size, _HASH_SEEDS_UNDER_STRESS if is_strict else _HASH_SEEDS)
        controls = servers.controls(seeds)
        world = getattr(self._device, "_world", None)  # a simulator's
        per_node = world and world.cluster and world.cluster.devices_per_node
        job: dict[str, Any] = {
            "argv": argv,
            "is_module": is_module,
            "directory": os.getcwd(),
            "environment": dict(os.environ),
            "size": size,
            "is_strict": is_strict,
            "poisons": self._standards.poisons,
            "is_simulated": world is not None,
            "version": parallel_device.__version__,
        }
        outputs = self.stdout, self._stderr
        # Under stress, the first run would use up what is piped in.
        reader = 0 if sys.__stdin__ and (not is_strict or os.isatty(0)) else None
        with open(os.devnull, "rb") as nothing:
            for rank in range(size):
                stdin = 0 if rank == reader else nothing.fileno()
                started = process.Process(rank, controls[rank % seeds], self._alarm, stdin, outputs)
                node = rank // (per_node or size)
                name = f"node{node}" if per_node else socket.gethostname()
                own = job | {"rank": rank, "node": node, "processor": name}
                self._agents.append(Agent(started, own, self._standards))

    def _serve(self) -> None:
        member = current_member("mpi4py_program")
        agent = self._agents[member.rank]
        member.step.origin = None  # the host's line says nothing about the script
        if member.step.on_stop(self._sound_alarm) is None:
            raise Cancelled
        if agent.process.status is None:
            agent.serve(member)

    def _sound_alarm(self) -> None:
        with contextlib.suppress(OSError):  # the run is over
            self._alarm[1].shutdown(socket.SHUT_WR)

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        """No rank outlives the block."""
        with contextlib.ExitStack() as afterwards:
            try:
                yield
            finally:
                for agent in self._agents:
                    afterwards.callback(agent.process.close)
                    if not agent.is_cleaning_up:
                        agent.process.kill()  # now, so that they all end side by side
                _let_finish([agent for agent in self._agents if agent.is_cleaning_up])

    def _raise_for_crash(self) -> None:
        for rank, agent in enumerate(self._agents):
            if number := agent.process.crash():
                error = UnavailableError(
                    f"the process of {self._listing([rank])} was ended by signal {number} "
                    f"({signal.strsignal(number)})"
                )
                raise errors.located(error, agent.process.stack()) from None

    def _raise_for_exits(self, symptom: BaseException | None) -> None:
        """The status is that of the first rank whose own is not 0."""
        alike: dict[tuple[int, str], list[int]] = {}
        for rank, agent in enumerate(self._agents):
            if status := agent.process.status:
                alike.setdefault((status, agent.exit_text), []).append(rank)
        if alike and not isinstance(symptom, CancelledError):
            lines = (
                f"{self._listing(ranks)} exited with status {status}{text}"
                for (status, text), ranks in alike.items()
            )
            (status, _), (first, *_) = next(iter(alike.items()))
            error = errors.RankExit(status, "\n".join(lines))
            streams = self.stdout, self._stderr
            last = [line for each in streams for line in each.lines(first)[-_LAST_LINES:]]
            if last and self._standards.are_strict:  # a search shows no output
                heading = f"The end of what {self._listing([first])} printed:"
                outcomes.add_note(error, "\n  ".join([heading, *last]))
            raise error from symptom

    def _listing(self, ranks: list[int]) -> str:
        return self._device._topology.listing(ranks)


def _let_finish(agents: list[Agent]) -> None:
    deadline = time.monotonic() + _CLEAN_UP_SECONDS
    for agent in agents:
        agent.process.let_finish(deadline)


def _allow_descriptors(ranks: int) -> None:
    needed = ranks * process.DESCRIPTORS + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise ResourceExhaustedError(
            f"{ranks} ranks need {needed:,} open files, and the limit is {hard:,}. "
            "Use fewer devices, or have `ulimit -Hn` raised."
        )
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
