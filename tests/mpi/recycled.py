"""Real MPI ranks for the contract suite, kept from test to test: a job takes a second to start.

The devices also keep the names that they have on threads, so that messages read the same. Starting,
closing and the real names are tested beside this file.
"""

import atexit
import math
from unittest import mock

from parallel_device import ParallelDevice
from parallel_device.mpi import MpiDevice
from parallel_device.mpi.host import backend
from parallel_device.mpi.host.job import Job

_idle = []


class _RecycledJob(Job):
    @classmethod
    def take(cls, launch, topology, setup):
        for job in _idle:
            if len(job.channels) == launch.count:
                _idle.remove(job)
                for channel in job.channels:
                    channel.send("setup", 0, topology, *setup[:-1], math.inf)
                return job
        job = cls(launch, topology, setup)
        for thread in (*job._readers, job._launcher._pump, job._launcher._reaper):
            thread.outlives_tests = True
        return job

    def close(self, **options):
        if self._end is not None or self._conversations:  # lost, or with an abandoned thread
            super().close(**options)
        elif self not in _idle:
            _idle.append(self)


class RecycledMpiDevice(MpiDevice):
    _make_topology = ParallelDevice._make_topology

    def _open_backend(self, *options):
        with mock.patch.object(backend, "Job", _RecycledJob.take):
            return super()._open_backend(*options)


@atexit.register
def _end_the_jobs():
    while _idle:
        Job.close(_idle.pop())
