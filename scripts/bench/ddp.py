"""The step of `train_torch.py` against DistributedDataParallel on gloo, with 2 of each.

It needs torch beside the library, so the suite `training` runs it as a program.
"""

import contextlib
import itertools
import multiprocessing
import os
import runpy
import sys
import tempfile
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import torch
import torch.distributed as dist
from environments import ROOT
from harness import print_table, race, timed, versus
from numpy.linalg import norm
from peers.contest import KEEP_MEMORY
from torch import nn

import parallel_device as pdev
from parallel_device.mpi import MpiDevice

EXAMPLE = runpy.run_path(ROOT / "scripts" / "examples" / "train_torch.py")
Case = namedtuple("Case", "widths rows steps")  # `steps` are timed together
CASES = {
    "10,000 weights": Case((64, 128, 10), 50, 50),
    "2.2 million weights": Case((64, 1024, 1024, 1024, 10), 512, 4),
}
Settings = namedtuple("Settings", "bucket_cap_mb gradient_as_bucket_view static_graph")
# DDP races with the fastest of these.
SETTINGS = [Settings(*each) for each in itertools.product((1, 25), (True, False), (True, False))]


def make_case(name):
    """The model and one batch, which are the same in every process."""
    widths, rows, _ = CASES[name]
    torch.manual_seed(0)
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), torch.randn(rows, widths[0]), torch.randint(10, (rows,))


def weights_of(replica):
    return nn.utils.parameters_to_vector(replica[0].parameters()).detach().numpy()


def warm_then_time(step, steps, barrier=lambda: None):
    timed(step, 2)()  # DDP lays out its buckets in its first two steps
    barrier()
    return timed(step, steps)()


# What a rank of gloo runs


def join(store, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)


@cache
def prepare(name, settings):
    """A replica and its step. With no settings, the ranks exchange nothing."""
    model, *batch = make_case(name)
    images, labels = (each.tensor_split(2)[dist.get_rank()] for each in batch)
    model, optimizer = replica = EXAMPLE["make_replica"](model)
    if settings is not None:
        model = nn.parallel.DistributedDataParallel(model, **settings._asdict())

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return replica, step


def time_on_gloo(name, settings):
    return warm_then_time(prepare(name, settings)[1], CASES[name].steps, dist.barrier)


def weights_on_gloo(name, settings):
    return weights_of(prepare(name, settings)[0])


def forget():
    prepare.cache_clear()


# The host


@contextlib.contextmanager
def gloo_ranks():
    """A function that calls another on both ranks, and gives their results."""

    def on_both(fn, *args):
        return [future.result() for future in [rank.submit(fn, *args) for rank in ranks]]

    os.environ.update(KEEP_MEMORY, GLOO_SOCKET_IFNAME="lo")
    pool = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, pool() as first, pool() as second:
        ranks = first, second
        for future in [each.submit(join, f"{folder}/store", r) for r, each in enumerate(ranks)]:
            future.result()
        yield on_both


def loop_on_the_devices(device, replica, batch, steps):
    """As in the example, and as with DDP."""
    train_step, rows = EXAMPLE["train_step"], len(batch[0])

    def loop(*args):
        return warm_then_time(partial(train_step, *args, rows), steps, pdev.barrier)

    return max(device.collect(loop, replica, *device.split(batch)))


def loop_on_the_host(device, replica, batch, steps):
    def step():
        device.execute(EXAMPLE["train_step"], replica, *device.split(batch), len(batch[0]))

    return warm_then_time(step, steps)


def contest(name, devices, gloo, rounds):
    def on_gloo(settings):
        return max(gloo(time_on_gloo, name, settings))

    trials = race({each: partial(on_gloo, each) for each in SETTINGS}, 2)
    best = min(trials, key=lambda each: min(trials[each]))
    gloo(forget)
    model, *batch = make_case(name)
    ways, replicas = {}, []
    for backend, device in devices.items():
        for loop, how in (loop_on_the_devices, ""), (loop_on_the_host, ", a batch an `execute`"):
            replica = device.create(EXAMPLE["make_replica"], model)
            replicas.append((device, replica))
            ways[backend + how] = partial(loop, device, replica, batch, CASES[name].steps)
    times = race(ways | {"DDP": partial(on_gloo, best), "alone": partial(on_gloo, None)}, rounds)

    expected = gloo(weights_on_gloo, name, best)[0]
    for device, replica in replicas:  # all have made the same steps, but for rounding
        difference = device.collect(weights_of, replica)[0] - expected
        assert norm(difference) < 0.05 * norm(expected - weights_of([model]))
    for way in ways:
        yield versus(f"PyTorch step, {name}, {way}", times, "DDP", (">", 1), way)
    yield versus(f"PyTorch step, {name}, with no exchange at all", times, "DDP", ours="alone")


def rows(rounds):
    # The MPI job comes first, so that it does not inherit gloo's environment.
    with pdev.ParallelDevice(2) as threads, MpiDevice(2) as ranks, gloo_ranks() as gloo:
        for name in CASES:
            yield from contest(name, {"threads": threads, "MPI": ranks}, gloo, rounds)


if __name__ == "__main__":
    print_table(rows(int(sys.argv[1])))
