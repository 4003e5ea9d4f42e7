"""A thread pool with a barrier, written with care: an error breaks the barrier, and is kept."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from queue import SimpleQueue

import numpy as np

from failures.mistakes import perform


class Peer:
    def __init__(self, folder):
        self.pool = ThreadPoolExecutor()  # its spare threads stand in for a stalled one

    def prepare(self, programs):
        return partial(Step(programs).run, self.pool)


class Step:
    def __init__(self, programs):
        self.programs = programs
        self.barrier = threading.Barrier(2)
        self.slots = [None, None]  # written before the barrier, and read after it
        self.inboxes = SimpleQueue(), SimpleQueue()

    def run(self, pool):
        futures = [pool.submit(self._on_thread, rank) for rank in range(2)]
        try:
            for future in futures:
                if not isinstance(future.exception(), threading.BrokenBarrierError):
                    future.result()
            return [future.result() for future in futures]
        finally:
            self.barrier.abort()

    def _on_thread(self, rank):
        try:
            return perform(self.programs[rank], rank, partial(self._communicate, rank))
        except Exception:
            self.barrier.abort()
            raise

    def _communicate(self, rank, call, x):
        match call.kind:
            case "all_reduce":
                return reduce({"sum": np.add, "max": np.maximum}[call.op], self._exchange(rank, x))
            case "all_gather":
                return np.concatenate(self._exchange(rank, x))
            case "broadcast":
                return self._exchange(rank, x)[call.root]
            case "send":
                return self.inboxes[1 - rank].put(x)
            case "recv":
                return self.inboxes[rank].get()

    def _exchange(self, rank, x):
        self.slots[rank] = x
        self.barrier.wait()
        values = self.slots[:]
        self.barrier.wait()
        return values
