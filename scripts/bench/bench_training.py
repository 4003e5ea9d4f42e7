"""The demo's training on 2 devices against one, and a PyTorch step against gloo's DDP."""

import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

from environments import ROOT
from harness import print_table, race, timed, versus
from threadpoolctl import threadpool_limits

import parallel_device as pdev


def report(options):
    print_table(demo_rows(options.rounds))
    print(flush=True)
    install = [ROOT / "scripts" / "test-libraries", "--version"]
    subprocess.run(install, check=True, stdout=sys.stderr)
    python = ROOT / ".venv-libraries" / "bin" / "python"
    subprocess.run([python, Path(__file__).with_name("ddp.py"), str(options.rounds)], check=True)


def demo_rows(rounds):
    """Two threads of BLAS are what one device can get from the second core without our help."""
    demo = runpy.run_path(ROOT / "scripts" / "demo.py")
    training, held_out = demo["load"]()

    def train(count, blas_threads):
        with pdev.ParallelDevice(count, blas_threads=None) as device:
            with threadpool_limits(blas_threads):
                weights = demo["train"](device, training)
            assert demo["accuracy"](weights, *held_out) > 0.95

    ways = {"ours": (2, 1), "one device": (1, 1), "one device with 2 BLAS threads": (1, 2)}
    times = race({name: timed(partial(train, *way)) for name, way in ways.items()}, rounds)
    yield versus("The demo's training", times, "one device", (">=", 1.6))
    yield versus("The demo's training", times, "one device with 2 BLAS threads")
