"""Bare threads: about the best that pure Python can do."""

from functools import partial

import numpy as np
from network import gradients

from peers.cases import CUTS, binary_size, update, weights
from peers.team import Team
from peers.ways import from_host, in_ranks

BLOCKS = 1 << 17, 1 << 19  # in elements


class Peer:
    def __init__(self, devices, folder):
        self.team = Team(devices)

    def dispatch(self, case):
        inputs = case.inputs()
        call = partial(self.team.each, lambda rank: np.negative(inputs[rank]))
        yield from_host("bare", "queues", call)

    def all_reduce(self, case):
        team, inputs = self.team, case.inputs()
        blocks = {f"blocks of {binary_size(4 * b)}": b for b in BLOCKS if b < case.length}
        if len(blocks) < len(BLOCKS):
            blocks["alone"] = None
        outs = [x.copy() for x in inputs]

        def into(block, rank):
            return partial(team.all_reduce_into, rank, inputs[rank], outs[rank], block)

        def in_place(block, rank):
            x = inputs[rank].copy()
            return partial(team.all_reduce_into, rank, x, x, block)

        for name, block in blocks.items():
            yield self._shared(name, team.all_reduce, inputs, block)
            yield in_ranks(team, "bare out=", f"{name}, another buffer", partial(into, block))
            yield in_ranks(team, "bare out=", f"{name}, in place", partial(in_place, block))

    def all_gather(self, case):
        return self._alone_and_together(self.team.all_gather, case.inputs())

    def all_to_all(self, case):
        return self._alone_and_together(self.team.all_to_all, case.inputs())

    def tree(self, case):
        def flattened(rank, leaves):
            total = self.team.all_reduce(rank, np.concatenate(leaves))
            return [total[cut] for cut in CUTS]

        yield self._shared("flattened", flattened, case.inputs())
        yield self._shared("alone", self.team.all_reduce_list, case.inputs())

    def training(self, case):
        start = weights()

        def step(rank, batch):
            return update(start, self.team.all_reduce_list(rank, gradients(start, *batch)))

        yield self._shared("alone", step, case.inputs())

    def _alone_and_together(self, collective, inputs):
        yield self._shared("alone", collective, inputs, False)
        yield self._shared("together", collective, inputs, True)

    def _shared(self, name, fn, inputs, *args):
        return in_ranks(self.team, "bare", name, lambda r: partial(fn, r, inputs[r], *args))
