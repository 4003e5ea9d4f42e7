"""The simulator against two hosts whose links `tc` shapes. It needs root and iproute2.

It fits a cluster to all-reduces at one rate, scales its bandwidth by the nominal rates alone, and
compares the predicted times of two examples with real ones. It also times the overlap example.
"""

import json
import os
import runpy
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from bench_simulator import prediction, ring_attention
from harness import Row, race, seconds, size, timed, versus

import parallel_device as pdev
from parallel_device.mpi import MpiDevice
from parallel_device.simulation import Cluster

HOSTS = ["alpha", "beta"]
CALIBRATED, PREDICTED = 200, (100, 400)  # Mbit/s
SIZES = [8, 1 << 18, 1 << 20, 1 << 22]
NO_RIGHTS = 77  # the status of scripts/hosts/run


def rows():
    command = [Path(__file__).parents[1] / "hosts" / "run", sys.executable, __file__]
    done = subprocess.run(command, stdout=subprocess.PIPE, timeout=300)
    if done.returncode == NO_RIGHTS:
        return [Row("Not run: it needs root and iproute2", "")]
    done.check_returncode()
    return [Row(*row) for row in json.loads(done.stdout)]


def shape(megabits):
    """Limit what each host sends."""
    for host in HOSTS:
        limit = f"tbf rate {megabits}mbit burst 64kb latency 200ms"
        subprocess.run(f"tc -n {host} qdisc replace dev eth0 root {limit}".split(), check=True)


def calibrate(device):
    def measure(nbytes):
        x = np.ones(nbytes // 4, np.float32)
        times = race({"ours": timed(partial(pdev.all_reduce, x))}, 5)["ours"]
        return pdev.all_reduce(statistics.median(times), "max")

    return Cluster.fit(SIZES, [device.collect(measure, n)[0] for n in SIZES], devices=len(device))


def data_parallel(example, device):
    step, axes = example["train_step"], tuple(device.mesh)

    def train(w1, w2, x, y):
        for _ in range(3):
            w1, w2, _ = step(w1, w2, x, y, axes, ())

    x, y, w1, w2 = example["make_problem"](1024, 256, 1024)
    return train, *device.replicate((w1, w2)), *device.split((x, y))


CASES = {
    "tensor_parallel.py": data_parallel,
    "ring_attention.py": partial(ring_attention, tokens=2048),
}


def predictions(device):
    shape(CALIBRATED)
    fitted = calibrate(device)
    link = f"{seconds(fitted.latency)}, {size(fitted.bandwidth)}/s"
    yield Row(f"Fitted at {CALIBRATED} Mbit/s", link)
    for rate in PREDICTED:
        shape(rate)
        cluster = Cluster(latency=fitted.latency, bandwidth=fitted.bandwidth * rate / CALIBRATED)
        for name, prepare in CASES.items():
            yield prediction(device, cluster, name, prepare, f"at {rate} Mbit/s")


def overlap(device):
    """As in the example's simulation, at a rate at which sending takes as long as computing."""
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "overlap.py")
    layers, x, y = example["make_problem"](2048, 256, 24)
    placed = device.replicate(layers), *device.split((x, y)), len(x)
    steps = {"ours": example["overlapped"], "blocking": example["blocking"]}
    calls = {name: timed(partial(device.execute, step, *placed)) for name, step in steps.items()}
    shape(100_000)
    computing = statistics.median(race({"blocking": calls["blocking"]}, 5)["blocking"])
    megabits = round(8e-6 * sum(layer.nbytes for layer in layers) / computing)
    shape(megabits)
    what = f"`overlap.py` at {megabits} Mbit/s"
    return versus(what, race(calls, 21), "blocking", (">=", 1 / 0.75))


if __name__ == "__main__":
    with MpiDevice(2, hosts=HOSTS, launcher=os.environ["TEST_HOSTS_LAUNCHER"]) as device:
        print(json.dumps([*predictions(device), overlap(device)]))
