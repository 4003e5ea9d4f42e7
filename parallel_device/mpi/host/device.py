"""`MpiDevice`: a `ParallelDevice` whose devices are processes."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.host.device import ParallelDevice
from parallel_device.mpi.host import addresses, command, nesting
from parallel_device.mpi.host.backend import MpiBackend
from parallel_device.mpi.host.launching import Launch
from parallel_device.rules.topology import Devices, Topology
from parallel_device.runtime.backend import Backend
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.step import Task


class MpiDevice(ParallelDevice):
    """Runs the same programs with each device in an MPI process of its own.

    Functions and arguments are copied to the workers, and tensors and variables stay there.

    Args:
        devices: a count or a mesh.
        hosts: the machines to run on. By default, this one.
        launcher: the command that starts an MPI job, such as "srun --mpi=pmi2 -n {n}". `{n}`
            stands for the number of devices, and `{hosts}` for the hosts with commas. The default
            is `mpiexec`.
        address: a name or address of this machine that the workers can reach. With `hosts`, the
            default is the one that leads to the first other machine. With only `launcher`, it is
            that of this machine's name or, if that is a loopback address, of its default route.
        keep_alive: the seconds of silence after which a worker counts as lost. `None` is no limit.
        start_timeout: the seconds that the workers have to start. `None` is no limit.
        options: the other options of `ParallelDevice`.
    """

    _backend: MpiBackend

    def __init__(
        self,
        devices: Devices = None,
        *,
        hosts: Sequence[str] | None = None,
        launcher: str | Sequence[str] | None = None,
        address: str | None = None,
        keep_alive: float | None = 30.0,
        start_timeout: float | None = 30.0,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if address is not None and not isinstance(address, str):
            raise InvalidArgumentError(f"address must be a string, not {checks.shown(address)}")
        self._hosts, self._launcher, self._address = command.checked_hosts(hosts), launcher, address
        self._keep_alive = checks.time_limit(keep_alive, "keep_alive")
        if not self._keep_alive:
            raise InvalidArgumentError("keep_alive must be more than 0. For no limit, pass None.")
        self._start_timeout = checks.time_limit(start_timeout, "start_timeout")
        self._seed = int.from_bytes(os.urandom(8)) if seed is None else seed
        super().__init__(devices, seed=self._seed, **options)

    def _make_topology(self, devices: Devices) -> Topology:
        if isinstance(devices, list | tuple):
            raise InvalidArgumentError(
                f"devices={checks.shown(devices)} lists names, but MPI devices are named by their "
                f"rank. Pass the count, {len(devices)}, or a mesh."
            )
        return Topology(devices, task_each=True)

    def _open_backend(
        self, blas_threads: int | None, initializer: Callable[[], object] | None
    ) -> Backend:
        if (problem := nesting.problem()) is not None:
            warnings.warn(problem, stacklevel=stacks.warning_level())
        launcher = command.launcher_words(self._launcher, self._hosts)
        address = self._address
        if address is None and (self._hosts or self._launcher is not None):
            address = addresses.choose(self._hosts)
        hosts = addresses.for_launcher(self._hosts, address)
        launch = Launch(
            command.worker_command(launcher, len(self), hosts),
            len(self),
            address,
            self._start_timeout,
            self._keep_alive,
            tuple(launcher),
            command.default_variables(address is None) if self._launcher is None else {},
        )
        setup = int(self._seed), blas_threads, self._keep_alive
        return MpiBackend(self._topology, launch, setup, initializer)

    def is_alive(self) -> bool:
        """Ask every worker, and return whether all answered. It does not wait for running steps."""
        return not self._runner.sequence.closed and self._backend.is_alive()

    def restart(self) -> None:
        """Start new workers, once the steps before this call have settled.

        Tensors and variables from before then raise `DataLossError`: load a checkpoint.
        """
        __tracebackhide__ = True
        request = self._core.request("restart", int, (), None)
        request.numbered, tasks = False, request.tasks

        def restart_when_first() -> Sequence[Task]:
            self._backend.restart()
            return tasks()

        request.tasks = restart_when_first
        self._runner.run(request)
