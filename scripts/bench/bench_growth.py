"""Whether ten times the work takes about ten times as long, and what very large cases cost."""

import contextlib
import gc
import tempfile
import time
import warnings
from functools import partial

import numpy as np
from harness import figure, peak_allocation, seconds, size

import parallel_device as pdev
from parallel_device.simulation import Cluster, Phantom, Simulator

LINKS = {"latency": "2 us", "bandwidth": "10 GB/s"}


# Each of these makes its input, and yields the work to be timed.


@contextlib.contextmanager
def relay(devices):
    def pass_on():
        rank = pdev.rank()
        hops = pdev.recv() if rank else 0
        if rank + 1 < devices:
            pdev.send(hops + 1, rank + 1)

    with Simulator(devices) as device:
        yield partial(device.execute, pass_on)


@contextlib.contextmanager
def burst(count, **more):
    def send_or_receive():
        for number in range(count):
            if pdev.rank() == 0:
                pdev.send(Phantom(500 + number), 1)
            else:
                pdev.recv(0)

    with Simulator(2, cluster=Cluster(**LINKS, **more)) as device:
        yield partial(device.execute, send_or_receive)


def burst_between_nodes(count):
    curve = [(1, 3e-6), (1e6, 2e-4)]
    return burst(count, curve=curve, devices_per_node=1, node_bandwidth="4 GB/s")


@contextlib.contextmanager
def fan_in(devices):
    def report_to_first():
        if pdev.rank():
            pdev.send(Phantom(500 + pdev.rank()), 0)
        else:
            for source in range(1, devices):
                pdev.recv(source)

    with Simulator(devices, cluster=Cluster(**LINKS)) as device:
        yield partial(device.execute, report_to_first)


@contextlib.contextmanager
def map_into_arrays(leaves):
    x, out = ({i: np.zeros(8) for i in range(leaves)} for _ in range(2))
    with pdev.ParallelDevice(2) as device:
        yield partial(device.map, dict, x, out=out, chunk_rows=4)


@contextlib.contextmanager
def map_into_columns(leaves):
    columns = list(np.zeros((8, leaves)).T)
    with pdev.ParallelDevice(2) as device:
        yield partial(device.map, list, columns, out=columns, chunk_rows=4)


@contextlib.contextmanager
def warn_of_arrays(leaves):
    tree = {f"layer{i}": np.zeros(8) for i in range(leaves)}
    with (
        pdev.ParallelDevice(2, placement="warn") as device,
        warnings.catch_warnings(action="ignore"),
    ):
        yield partial(device.execute, len, tree)


@contextlib.contextmanager
def reduce_into_columns(leaves):
    def reduce():
        pdev.all_reduce([np.ones(8)] * leaves, out=list(np.empty((8, leaves)).T))

    with pdev.ParallelDevice(2) as device:
        yield partial(device.execute, reduce)


@contextlib.contextmanager
def unpack_nested(leaves):
    with pdev.ParallelDevice(1) as outer, pdev.ParallelDevice(2) as inner:
        nested = outer.pack([inner.split([np.zeros(8)] * leaves)])
        yield partial(outer.collect, lambda: inner.unpack(nested))


@contextlib.contextmanager
def load_on_another_mesh(devices):
    with tempfile.TemporaryDirectory() as folder:
        with pdev.ParallelDevice(devices + 1) as device:
            device.save(f"{folder}/state", device.split(np.zeros(10_000)), layout=pdev.Split(0))
        with pdev.ParallelDevice(devices) as device:
            yield partial(device.load, f"{folder}/state")


@contextlib.contextmanager
def empty_step(devices):
    with pdev.ParallelDevice(devices) as device:
        device.execute(lambda: None)  # which starts the threads
        yield partial(device.execute, lambda: None)


@contextlib.contextmanager
def pass_numbers(length):
    with pdev.ParallelDevice(2) as device:
        yield partial(device.execute, len, [0.5] * length)


@contextlib.contextmanager
def refuse_numbers(length):
    with pdev.ParallelDevice(2) as device:
        yield partial(expect, pdev.InvalidArgumentError, device.split, [0.5] * length)


@contextlib.contextmanager
def deadlock(devices):
    with Simulator(devices) as device:
        yield partial(expect, pdev.DeadlockError, device.execute, pdev.recv)


GROWING = [
    ("simulated devices in a relay of any-source receives", relay, 100),
    ("simulated messages of unequal sizes in flight", burst, 100),
    ("such messages between nodes, with a fitted curve", burst_between_nodes, 100),
    ("simulated senders to one receiver", fan_in, 100),
    ("leaves of `map` with `out=`", map_into_arrays, 200),
    ("columns of one matrix that `map` overwrites", map_into_columns, 200),
    ("columns of one matrix as `out=` of `all_reduce`", reduce_into_columns, 200),
    ('plain arrays under `placement="warn"`', warn_of_arrays, 500),
    ("nested tensors unpacked in device code", unpack_nested, 1000),
    ("devices that load from another mesh", load_on_another_mesh, 40),
    ("threads in an empty step", empty_step, 400),
    ("numbers in a list that `split` refuses", refuse_numbers, 100_000),
]


def rows():
    for what, case, count in GROWING:
        yield growth(what, case, count)
    yield limit("An empty step on 4,096 threads", empty_step, 4096, 1)
    yield limit("3 million numbers in a list, passed to a step", pass_numbers, 3_000_000, 0.3)
    yield limit("3 million numbers in a list, refused by `split`", refuse_numbers, 3_000_000, 0.3)
    yield limit("Diagnosing a deadlock of 1,000 any-source receives", deadlock, 1000)
    yield exchange("all_to_all", lambda: pdev.all_to_all(np.ones(3)))
    yield exchange("route", lambda: pdev.route(np.ones(3), np.arange(3)))


def growth(what, case, count):
    cpu_seconds(case, 2)  # which imports what it needs
    few, many = cpu_seconds(case, count), cpu_seconds(case, 10 * count)
    what = f"{10 * count:,} against {count:,} {what}"
    row = figure(what, many / few, "{:.1f} times".format, ("<=", 20))
    return row._replace(peer=f"{seconds(many)} against {seconds(few)} of CPU time")


def limit(what, case, count, most=None):
    return figure(f"{what}: CPU time", cpu_seconds(case, count), seconds, most and ("<", most))


def exchange(name, step, devices=2000):
    with Simulator(devices) as device:
        device.execute(lambda: None)
        peak = peak_allocation(partial(device.collect, step))
    return figure(f"Peak allocation of `{name}` on {devices:,} devices, 3 numbers each", peak, size)


def cpu_seconds(case, count):
    with case(count) as work:
        gc.collect()  # or it would pay for the garbage of an earlier case
        start = time.process_time()
        work()
        return time.process_time() - start


def expect(error, fn, *args):
    with contextlib.suppress(error):
        fn(*args)
        raise AssertionError(f"no {error.__name__} was raised")
