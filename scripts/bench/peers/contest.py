"""Check every contender's result, find its fastest way, and race them in turn."""

import contextlib
import itertools
import signal
import statistics
import sys
import time
from functools import partial
from multiprocessing.connection import wait
from typing import NamedTuple

from harness import race, seconds
from processes import Job

from parallel_device.rules.cores import available_cores

SAMPLE = 0.04  # the seconds that one contender is timed for in one round
TRIALS = 3
REPLY_LIMIT = 300
# For peers that call malloc in every collective: otherwise they pay for fresh pages each time.
KEEP_MEMORY = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}


class Entry(NamedTuple):
    job: Job
    key: tuple  # the column, and the name of the way
    contender: partial


def setups(peer, devices):
    """The environment variables to try a peer with, by a label for each set."""
    base = KEEP_MEMORY if peer in ("jax", "gloo", "mpi") else {}
    if peer == "mpi" and devices > available_cores():
        return {"spinning": base, "sleeping": base | {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}}
    return {"": base}


class Contest(contextlib.ExitStack):
    """Workers for each of the contenders named."""

    def __init__(self, peers, devices):
        super().__init__()
        self.jobs = {}  # each with the label of its setup
        self.reasons = {}  # by (peer, measure), why there is no figure
        with contextlib.ExitStack() as stack:
            for peer in peers:
                for label, settings in setups(peer, devices).items():
                    job = Job("peers.worker", peer, devices, settings=settings)
                    self.jobs[stack.enter_context(contextlib.closing(job))] = label
            self.push(stack.pop_all())

    def run(self, case, rounds):
        """For each column, its seconds in each round."""
        answers, contenders, names = case.answers(), {}, {}
        for _, group in itertools.groupby(self.jobs, lambda job: job.peer):
            jobs = list(group)
            columns = self._checked_ways(jobs, case, answers)
            best = [fastest(ways, min(TRIALS, rounds)) for ways in columns]
            for job in jobs:
                ask(job, "keep", [entry.key for entry in best if entry.job is job])
            for job, (column, name), contender in best:
                contenders[column] = contender
                names[column] = f"{name} {self.jobs[job]}".strip()
        times = race(contenders, rounds)
        for job in self.jobs:
            ask(job, "release")
        figures = [f"{c} ({names[c]}) {seconds(statistics.median(t))}" for c, t in times.items()]
        print(f"{case}, {case.devices} devices: {'; '.join(figures)}", file=sys.stderr)
        return times

    def idle_load(self, pause=1):
        """The share of a core that all the workers together use while none is asked anything."""

        def used():
            return sum(sum(ask(job, "processor_time")) for job in self.jobs)

        before = used()
        time.sleep(pause)
        return (used() - before) / pause

    def _checked_ways(self, jobs, case, answers):
        """A list of entries for each column."""
        columns = {}
        for job in jobs:
            keys = ask(job, "prepare", case)[0]
            if isinstance(keys, str):
                self.reasons[job.peer, case.measure] = keys
                continue
            for key in keys:
                check(job, key, case, answers)
                columns.setdefault(key[0], []).append(Entry(job, key, calibrated(job, key)))
        return columns.values()


def ask(job, method, *args):
    """Call a method of the worker in each of the job's processes."""
    replies = {}
    if polls := job.peer == "gloo":  # its threads wake on a timer, so it is stopped between calls
        job.signal(signal.SIGCONT)
    try:
        for connection in job.connections:
            connection.send((method, args))
        while waiting := set(job.connections) - set(replies):
            if not (ready := wait(waiting, REPLY_LIMIT)):
                raise TimeoutError
            replies |= {connection: connection.recv() for connection in ready}
    except (EOFError, OSError) as error:
        raise RuntimeError(f"{job.peer} failed in {method}{args}:\n{job.output()}") from error
    if polls:
        job.signal(signal.SIGSTOP)
    return [replies[connection] for connection in job.connections]


def check(job, key, case, answers):
    results = [result for reply in ask(job, "results", key) for result in reply]
    for rank, (result, answer) in enumerate(zip(results, answers, strict=True)):
        if not case.agrees(result, answer):
            raise AssertionError(f"{case}: {key} differs from NumPy on device {rank}")


def fastest(entries, trials):
    if len(entries) == 1:
        return entries[0]
    times = [{entry: entry.contender() for entry in entries} for _ in range(trials)]
    return min(entries, key=lambda entry: statistics.median(trial[entry] for trial in times))


def calibrated(job, key):
    """A contender that takes about `SAMPLE`, after a few calls to refill the caches."""

    def measure(repeats):
        return max(ask(job, "seconds", key, 1 + repeats // 8, repeats))

    repeats = 1
    while (each := measure(repeats)) * repeats < SAMPLE / 4:
        repeats *= 4
    return partial(measure, max(1, round(SAMPLE / each)))
