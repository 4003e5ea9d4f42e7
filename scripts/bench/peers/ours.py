"""This library, on threads: from the host, and inside a step."""

from functools import partial

import numpy as np
from network import gradients

import parallel_device as pdev
from peers.cases import update, weights
from peers.ways import from_host, in_ranks


class Peer:
    def __init__(self, devices, folder):
        self.device = pdev.ParallelDevice(devices)

    def each(self, fn):
        return self.device.collect(lambda: fn(pdev.rank()))

    def barrier(self, rank):
        pdev.barrier()

    def dispatch(self, case):
        yield self._execute(np.negative, case.inputs())

    def all_reduce(self, case):
        def into(rank, in_place):
            x = case.input(rank)
            return partial(pdev.all_reduce, x, out=x if in_place else x.copy())

        yield from self._both(pdev.all_reduce, case.inputs())
        yield in_ranks(self, "ours out=", "another buffer", partial(into, in_place=False))
        yield in_ranks(self, "ours out=", "in place", partial(into, in_place=True))

    def all_gather(self, case):
        return self._both(pdev.all_gather, case.inputs())

    def all_to_all(self, case):
        return self._both(pdev.all_to_all, case.inputs())

    def tree(self, case):
        def one_by_one(leaves):
            return [pdev.all_reduce(leaf) for leaf in leaves]

        inputs = case.inputs()
        yield from self._both(pdev.all_reduce, inputs)
        yield in_ranks(self, "50 calls", "in a step", lambda r: partial(one_by_one, inputs[r]))

    def training(self, case):
        start = weights()

        def step(batch):
            return update(start, pdev.all_reduce(gradients(start, *batch)))

        return self._both(step, case.inputs())

    def _execute(self, fn, inputs):
        call = partial(self.device.execute, fn, self.device.pack(inputs))
        return from_host("ours", "execute", call, self.device.unpack)

    def _both(self, fn, inputs):
        yield self._execute(fn, inputs)
        yield in_ranks(self, "ours shared", "in a step", lambda rank: partial(fn, inputs[rank]))
