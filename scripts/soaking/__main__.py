"""Run real steps from two hosts at once, with random failures, cancellations and timeouts.

The status is 1 after a hang, a wrong value, a masked error or a leak. The seed fixes what every
step does, but not how the threads interleave.
"""

import argparse
import faulthandler
import itertools
import os
import queue
import sys
import threading
import time
import traceback
from collections import Counter
from random import Random

import numpy as np

import parallel_device as pdev
from soaking import leaks
from soaking.host import Host
from soaking.plan import Plan, RemotePlan, SoakError

MESHES = (2, 3, {"dp": 2, "tp": 2}, 8)
MPI_MESHES = (2, 3, {"dp": 2, "tp": 2}, 5)  # 5 take three rounds to agree, the last one short
LONGEST_ROUND = 500
FEWEST_ROUNDS = 3 * len(MESHES)  # the first on each device fills caches
SWITCH_INTERVALS = (0.005, 0.0001, 0.00001)  # Python's own, and two that preempt far more often


def main():
    options = parse_arguments()
    print(f"{options.steps:,} steps with --seed {options.seed}", flush=True)
    try:
        soak(options.steps, options.seed, options.patience, options.backend == "mpi")
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # the other host may be stuck, and Python would wait for it
    print("No hang, wrong value, masked error or leak.")


def parse_arguments():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="default: a million")
    parser.add_argument("--backend", choices=["threads", "mpi"], default="threads")
    parser.add_argument("--seed", type=int, default=Random().getrandbits(32), help="default: new")
    parser.add_argument(
        "--patience",
        type=float,
        default=120,
        help=f"seconds after which a round of up to {LONGEST_ROUND} steps has hung (default: 120)",
    )
    options = parser.parse_args()
    if options.steps < 2 * FEWEST_ROUNDS or not options.patience > 0:
        parser.error(f"--steps must be at least {2 * FEWEST_ROUNDS}, and --patience above 0")
    return options


def soak(steps, seed, patience, on_mpi):
    began, threads = time.monotonic(), threading.active_count()
    faulthandler.dump_traceback_later(patience, exit=True)
    pairs = [open_hosts(mesh, seed, on_mpi) for mesh in (MPI_MESHES if on_mpi else MESHES)]
    devices = [host.device for host, _ in pairs]
    # On MPI each device also has a thread that hears its worker, and each launcher has two.
    serving = sum(2 * len(device) + 2 if on_mpi else len(device) for device in devices)
    rounds = max(FEWEST_ROUNDS, -(-steps // LONGEST_ROUND))
    ends = [steps * number // rounds for number in range(rounds + 1)]
    for number, (start, end) in enumerate(itertools.pairwise(ends)):
        faulthandler.dump_traceback_later(patience, exit=True)
        sys.setswitchinterval(SWITCH_INTERVALS[number % len(SWITCH_INTERVALS)])
        run_round(pairs[number % len(pairs)], end - start)
        leaks.require_threads(threads + serving + len(devices), patience / 4)  # with the drivers
        if number == len(devices) - 1:
            memory = leaks.Memory(devices if on_mpi else ())
        elif number >= len(devices):
            memory.check()
        if (number + 1) % 100 == 0:
            print(f"{end:,} steps, {time.monotonic() - began:.0f} s, {memory}", flush=True)
    for device in devices:
        device.close()  # which raises any error that no step has reported
    leaks.require_threads(threads, patience / 4)
    faulthandler.cancel_dump_traceback_later()

    hosts = list(itertools.chain(*pairs))
    for ending, count in sum((host.endings for host in hosts), Counter()).most_common():
        print(f"{count:9,} {ending}")
    print(f"Steps that abandoned a thread: {sum(host.abandonments for host in hosts):,}")
    print(f"{time.monotonic() - began:.0f} s, {memory}")


def open_hosts(mesh, seed, on_mpi):
    kind, kind_of_plan = pdev.ParallelDevice, Plan
    if on_mpi:
        from parallel_device.mpi import MpiDevice

        kind, kind_of_plan = MpiDevice, RemotePlan
    # With no limit on the grace, a device that misses its wake-up hangs and is not abandoned.
    device = kind(mesh, grace=None)
    variable = device.variable(np.zeros(2, np.int64))
    randoms = (Random(f"{seed} {len(device)} {number}") for number in (0, 1))
    return [Host(n, device, variable, random, kind_of_plan) for n, random in enumerate(randoms)]


def run_round(hosts, steps):
    ended = queue.SimpleQueue()

    def drive(host):
        try:
            host.drive((steps + host.number) // 2)
            ended.put(None)
        except BaseException as error:
            ended.put(error)

    for host in hosts:
        threading.Thread(target=drive, args=(host,), name=f"host {host.number}").start()
    for _ in hosts:
        if (error := ended.get()) is not None:
            raise error
    values = hosts[0].device.unpack(hosts[0].variable.value)
    totals = [host.total for host in hosts]
    if any(value.tolist() != totals for value in values):
        raise SoakError(f"wrong variable: {values} after a round, not {totals} on each device")


if __name__ == "__main__":
    main()
