"""torch.distributed on gloo over loopback."""

import link
import torch
import torch.distributed as dist

from failures.mistakes import perform


class Peer:
    def __init__(self, folder):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=link.rank(), world_size=2)

    def prepare(self, programs):
        return lambda: [perform(programs[link.rank()], link.rank(), communicate)]


def communicate(call, x):
    x, other = torch.from_numpy(x), 1 - link.rank()
    match call.kind:
        case "all_reduce":
            dist.all_reduce(x, getattr(dist.ReduceOp, call.op.upper()))
        case "all_gather":
            pieces = [torch.empty_like(x), torch.empty_like(x)]
            dist.all_gather(pieces, x)
            return torch.cat(pieces)
        case "broadcast":
            dist.broadcast(x, call.root)
        case "send":
            return dist.send(x, other)
        case "recv":
            dist.recv(x, other)
    return x
