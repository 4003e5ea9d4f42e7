"""This library, on threads. A collective's number is its `label`."""

import parallel_device as pdev
from failures.mistakes import perform


class Peer:
    def __init__(self, folder):
        self.device = pdev.ParallelDevice(2)

    def prepare(self, programs):
        def step():
            return perform(programs[pdev.rank()], pdev.rank(), communicate)

        return lambda: self.device.collect(step)


def communicate(call, x):
    label, other = str(call.number), 1 - pdev.rank()
    match call.kind:
        case "all_reduce":
            return pdev.all_reduce(x, call.op, label=label)
        case "all_gather":
            return pdev.all_gather(x, label=label)
        case "broadcast":
            return pdev.broadcast(x, root=call.root, label=label)
        case "send":
            return pdev.send(x, other)
        case "recv":
            return pdev.recv(other)
