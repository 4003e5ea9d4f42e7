"""This checkout and the last release, beside a busy process for each core."""

import contextlib
import subprocess
import sys
from functools import partial

from bench_release import LONG, NOISE
from harness import race, versus
from serving import RELEASE, served, served_release
from workloads import TIMES

from parallel_device.rules.cores import available_cores


def rows():
    with contextlib.ExitStack() as stack:
        ours, theirs = stack.enter_context(served()), stack.enter_context(served_release())
        for _ in range(available_cores()):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        for name in TIMES:
            if name != LONG:
                times = race({"ours": partial(ours, name), RELEASE: partial(theirs, name)})
                yield versus(name, times, RELEASE, (">=", NOISE))
