"""A program that prints what device code finds around it. Its argument is a launcher, if any."""

import json
import os
import subprocess
import sys
from pathlib import Path

import parallel_device as pdev
from parallel_device.mpi import MpiDevice


def read_input():
    return Path("/proc/self/fd/0").read_text(), os.read(0, 4096).decode(), sys.stdin.read()


def output_of(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def variables():
    return json.loads(output_of("import json, os; print(json.dumps(dict(os.environ)))"))


def inner_sums():
    if pdev.rank() > 0:
        return None
    with MpiDevice(2) as inner:
        return inner.collect(lambda: int(pdev.all_reduce(1)))


if __name__ == "__main__":
    with MpiDevice(2, launcher=sys.argv[1] if sys.argv[1:] else None) as device:
        seen = {
            "input": device.collect(read_input),
            "size of a child's world": device.collect(
                output_of, "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"
            ),
            "variables": device.collect(variables),
            "host's variables": variables(),
            "inner sums": device.collect(inner_sums),
        }
    print(json.dumps(seen))
