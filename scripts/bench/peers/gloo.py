"""torch.distributed on gloo over loopback, with buffers that are allocated once."""

import link
import torch
import torch.distributed as dist

from peers.cases import LEAVES, RATE, weights
from peers.ways import in_ranks

CANNOT = {"dispatch": "its ranks run by themselves, with no host to dispatch from"}


class Peer:
    def __init__(self, devices, folder):
        self.rank = link.rank()
        torch.set_num_threads(1)
        store = f"file://{folder}/store"
        dist.init_process_group("gloo", store, rank=self.rank, world_size=devices)

    def each(self, fn):
        return [fn(self.rank)]

    def barrier(self, rank):
        dist.barrier()

    def all_reduce(self, case):
        yield self._fill("in place", dist.all_reduce, self._input(case))

    def all_gather(self, case):
        x, out = self._input(case), torch.empty(case.length)
        pieces = list(torch.empty(case.length).chunk(case.devices))
        yield self._fill("one tensor", dist.all_gather_into_tensor, out, x)
        yield self._fill("a list", dist.all_gather, pieces, x)

    def all_to_all(self, case):
        x = self._input(case)
        yield self._fill("one tensor", dist.all_to_all_single, torch.empty_like(x), x)

    def tree(self, case):
        leaves = [torch.from_numpy(leaf) for leaf in case.input(self.rank)]
        flat = torch.cat(leaves)
        views = flat.split(LEAVES)

        def call():
            dist.all_reduce(torch.cat(leaves, out=flat))
            return views

        yield self._way("one bucket", call)

    def training(self, case):
        start = [torch.from_numpy(w).requires_grad_() for w in weights()]
        images, labels = map(torch.from_numpy, case.input(self.rank))

        def step():
            scores = torch.relu(images @ start[0]) @ start[1]
            loss = torch.nn.functional.cross_entropy(scores, labels, reduction="sum")
            total = torch.autograd.grad(loss, start)
            for work in [dist.all_reduce(leaf, async_op=True) for leaf in total]:
                work.wait()
            return [w.detach().add(g, alpha=-RATE) for w, g in zip(start, total, strict=True)]

        yield self._way("autograd", step)

    def _input(self, case):
        return torch.from_numpy(case.input(self.rank))

    def _fill(self, name, collective, out, *source):
        def call():
            collective(out, *source)
            return out

        return self._way(name, call)

    def _way(self, name, call):
        return in_ranks(self, "gloo", name, lambda rank: call)
