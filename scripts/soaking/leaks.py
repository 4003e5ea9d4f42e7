"""Counting threads and memory between rounds, when nothing runs."""

import gc
import linecache
import mmap
import sys
import sysconfig
import threading
import time
from pathlib import Path

import numpy as np

import parallel_device as pdev
from soaking.plan import SoakError

# Room for caches that are still filling. It does not grow with the number of steps.
SPARE_BLOCKS = 1000
SPARE_BYTES = 256 << 10
SPARE_RESIDENT_BYTES = 32 << 20  # of an MPI worker; a leaked transfer would hold 38 kB


def require_threads(allowed, seconds):
    """Wait until only `allowed` threads are left. An abandoned one may still be on its way out."""
    deadline = time.monotonic() + seconds
    while len(threads := threading.enumerate()) > allowed:
        if time.monotonic() > deadline:
            names = sorted(thread.name for thread in threads)
            raise SoakError(f"thread leak: {len(names)} threads, not {allowed}: {names[:40]}")
        time.sleep(0.01)  # there is no waiting for whichever thread ends first


class Memory:
    """The growth, since it was made, of Python's allocated blocks and of its containers.

    Not of the host's resident size, which depends on what malloc keeps for each thread. That of
    the workers of `remote` devices counts, since Python cannot see what MPI holds.
    """

    def __init__(self, remote=()):
        self._remote = remote
        self._start = self._measure()
        self.blocks = self.bytes = self.resident = 0

    def check(self):
        self.blocks, self.bytes, self.resident = (self._measure() - self._start).max(axis=0)
        if (
            self.blocks > SPARE_BLOCKS
            or self.bytes > SPARE_BYTES
            or self.resident > SPARE_RESIDENT_BYTES
        ):
            raise SoakError(f"memory leak: {self}")

    def __str__(self):
        resident = f", {self.resident:+,} resident in a worker" if self._remote else ""
        return f"{self.blocks:+,} blocks, {self.bytes:+,} bytes in containers{resident}"

    def _measure(self):
        workers = [row for device in self._remote for row in device.collect(_measure_worker)]
        return np.array([(*_measure(), 0), *workers])


def _measure_worker():
    pdev.barrier()  # which waits until the failed steps before it have been cleared away
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return *_measure(), pages * mmap.PAGESIZE


def _measure():
    linecache.clearcache()  # it has each file that was in the stack of a timeout
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    containers = gc.get_objects()
    return _blocks(containers), sum(map(sys.getsizeof, containers))


def _blocks(containers):
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return sys.getallocatedblocks()
    # That count would include freed blocks that have yet to go back to the thread that made them.
    return len(set(map(id, containers)).union(map(id, gc.get_referents(*containers))))
