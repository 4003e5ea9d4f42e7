"""Collectives on bare threads: no checks, no cancellation, no errors."""

import itertools
import os
import threading
from functools import partial
from queue import SimpleQueue

import numpy as np

from parallel_device.rules.cores import available_cores


class Team:
    def __init__(self, size):
        self.size = size
        self.workers = min(size, available_cores())
        self.values = [None] * size  # each rank writes its own, and the last to arrive reads all
        self.arrivals = itertools.count(1)  # `next` is atomic
        self.inboxes = [SimpleQueue() for _ in range(size)]
        self.helped, self.returned = SimpleQueue(), SimpleQueue()
        self.tasks = [SimpleQueue() for _ in range(size)]
        threading.excepthook = lambda args: (threading.__excepthook__(args), os._exit(1))
        for rank in range(size):
            threading.Thread(target=self._serve, args=[rank], daemon=True).start()

    def each(self, fn):
        results = [None] * self.size
        finished = itertools.count(1)
        for tasks in self.tasks:
            tasks.put((fn, results, finished))
        self.returned.get()
        return results

    def barrier(self, rank):
        self._meet(rank, None, lambda rank, values: None)

    def all_reduce(self, rank, x, block=None):
        """One result for all. The last to arrive adds alone, or shares out blocks."""
        return self._meet(rank, x, partial(self._add_blocks, block) if block else _add)

    def all_reduce_into(self, rank, x, out, block=None):
        self._meet(rank, (x, out), partial(self._add_into, block))
        return out

    def all_reduce_list(self, rank, leaves):
        return self._meet(rank, leaves, _add_lists)

    def all_gather(self, rank, x, together=False):
        return self._meet(rank, x, self._join_together if together else _join)

    def all_to_all(self, rank, x, together=False):
        if not together:
            return self._meet(rank, x, _transpose)[rank]
        result = np.concatenate([x[rank] for x in self._meet(rank, x, lambda _, values: values)])
        self.barrier(rank)  # nobody may change an input while it is being read
        return result

    def _serve(self, rank):
        np.seterr(over="ignore")  # sums in place reach infinity
        while True:
            fn, results, finished = self.tasks[rank].get()
            results[rank] = fn(rank)
            if next(finished) == self.size:
                self.returned.put(None)
            del fn, results

    def _meet(self, rank, value, finish):
        self.values[rank] = value
        if next(self.arrivals) % self.size:
            while callable(message := self.inboxes[rank].get()):
                self.helped.put(message())
            return message
        result = finish(rank, self.values[:])
        for other, inbox in enumerate(self.inboxes):
            if other != rank:
                inbox.put(result)
        return result

    def _share(self, rank, job, items):
        """Do `job(item)` for all items, with no more ranks at work than there are cores."""
        remaining = iter(items)

        def work():
            for item in remaining:
                job(item)

        helpers = range(1, min(self.workers, len(items)))
        for offset in helpers:
            self.inboxes[rank - offset].put(work)
        work()
        for _ in helpers:
            self.helped.get()

    def _add_blocks(self, block, rank, values):
        total = np.empty_like(values[0])
        cuts = _cuts(len(total), block)
        self._share(rank, lambda cut: _add(rank, [x[cut] for x in values], total[cut]), cuts)
        return total

    def _add_into(self, block, rank, pairs):
        def job(cut):
            total = _add(rank, [x[cut] for x, _ in pairs], pairs[0][1][cut])
            for _, out in pairs[1:]:
                out[cut] = total

        if block:
            self._share(rank, job, _cuts(len(pairs[0][0]), block))
        else:
            job(...)

    def _join_together(self, rank, values):
        rows = np.empty((self.size, len(values[0])), values[0].dtype)
        self._share(rank, lambda row: np.copyto(rows[row], values[row]), range(self.size))
        return rows.ravel()


def _add(rank, values, out=None):
    total = np.add(values[0], values[1], out)
    for x in values[2:]:
        total += x
    return total


def _add_lists(rank, lists):
    return [_add(rank, leaves) for leaves in zip(*lists, strict=True)]


def _join(rank, values):
    return np.concatenate(values)


def _transpose(rank, values):
    return np.concatenate(values, axis=1)


def _cuts(length, block):
    return [slice(start, start + block) for start in range(0, length, block)]
