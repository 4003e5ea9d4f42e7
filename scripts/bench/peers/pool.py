"""A fan-out over `ThreadPoolExecutor`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from network import gradients

from peers.cases import SIZED, update, weights
from peers.ways import from_host

CANNOT = dict.fromkeys([*SIZED, "tree"], "it has no collectives")


class Peer:
    def __init__(self, devices, folder):
        self.pool = ThreadPoolExecutor(devices)

    def dispatch(self, case):
        inputs = case.inputs()
        yield from_host("pool", "submit", lambda: self._fan_out(np.negative, inputs))

    def training(self, case):
        start, inputs = weights(), case.inputs()

        def step():
            parts = self._fan_out(lambda batch: gradients(start, *batch), inputs)
            return update(start, [sum(rest, first) for first, *rest in zip(*parts, strict=True)])

        yield from_host("pool", "the host adds", step, lambda result: [result] * case.devices)

    def _fan_out(self, fn, inputs):
        futures = [self.pool.submit(fn, x) for x in inputs]
        return [future.result() for future in futures]
