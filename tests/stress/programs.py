"""Small programs with one bug each. With `bug=False`, each is its own correct twin."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import parallel_device as pdev


class Case(NamedTuple):
    family: str
    kind: str
    options: dict
    buggy: Callable
    twin: Callable


CASES = {}
DEEP = "two or more switches"


def case(family, kind, devices=3, **options):
    def register(program):
        pair = partial(program, bug=True), partial(program, bug=False)
        CASES[program.__name__] = Case(family, kind, {"devices": devices, **options}, *pair)
        return program

    return register


def on_devices(step):
    """The program that runs `step(bug)` once."""

    def program(device, bug):
        return device.collect(lambda: step(bug))

    program.__name__ = step.__name__
    return program


@case("invalid parameters", "error")
@on_devices
def root_past_the_end(bug):
    return pdev.broadcast(pdev.rank(), root=pdev.size() if bug else pdev.size() - 1)


@case("invalid parameters", "error")
@on_devices
def neighbour_past_the_end(bug):
    if bug or pdev.rank() + 1 < pdev.size():
        pdev.send(1, pdev.rank() + 1)
    return pdev.recv(pdev.rank() - 1) if pdev.rank() else None


@case("mismatched parameters", "mismatch")
def uneven_shards_summed(device, bug):
    rows = device.split(np.arange(10.0))
    return device.execute(lambda x: pdev.all_reduce(x if bug else x.sum()), rows)


@case("mismatched parameters", "mismatch")
@on_devices
def integer_zero_on_one_device(bug):
    nothing = 0 if bug else 0.0
    return pdev.all_reduce(np.array([0.5 if pdev.rank() else nothing]))


@case("mismatched parameters", "mismatch")
@on_devices
def each_its_own_root(bug):
    return pdev.broadcast(pdev.rank(), root=pdev.rank() if bug else 0)


@case("call order", "mismatch")
@on_devices
def gradients_in_two_orders(bug):
    names = ["w", "b"] if pdev.rank() else ["b", "w"]
    return {name: pdev.all_reduce(1.0, label=name) for name in (names if bug else sorted(names))}


@case("call order", "deadlock")
@on_devices
def everybody_receives_first(bug):
    after = (pdev.rank() + 1) % pdev.size()
    if pdev.rank() == 0 and not bug:
        pdev.send(0, after)
        return pdev.recv()
    got = pdev.recv()
    pdev.send(got + 1, after)
    return got


@case("missing calls", "deadlock")
def one_batch_fewer(device, bug):
    def train(batches):
        count = len(batches) if bug else pdev.all_reduce(len(batches), "max")
        return sum(pdev.all_reduce(batches[i : i + 1].sum()) for i in range(count))

    return device.execute(train, device.split(np.arange(4.0)))


@case("missing calls", "deadlock")
@on_devices
def only_the_logger_reduces(bug):
    return pdev.all_reduce(1.0) if pdev.rank() == 0 or not bug else None


@case("missing calls", "mismatch")
@on_devices
def last_message_unread(bug):
    if pdev.rank():
        return pdev.send(1, 0)
    return [pdev.recv(source) for source in range(1, pdev.size() - bug)]


@case("message races", "error")
@on_devices
def size_then_data(bug):
    if pdev.rank():
        pdev.send(pdev.rank(), 0)
        pdev.send(np.ones(pdev.rank()), 0)
        return
    for _ in range(2):
        size, source = pdev.recv(with_source=True)
        data = pdev.recv(None if bug else source)
        assert np.shape(data) == (size,)


@case("message races", "nondeterminism")
@on_devices
def results_in_arrival_order(bug):
    if pdev.rank():
        return pdev.send(pdev.rank(), 0)
    return [pdev.recv(None if bug else source) for source in (1, 2)]


@case("message races", "nondeterminism", devices=4)
@on_devices
def floats_summed_as_they_come(bug):
    if pdev.rank():
        return pdev.send([1e16, -1e16, 1.0][pdev.rank() - 1], 0)
    total = 0.0
    for source in 1, 2, 3:
        total += pdev.recv(None if bug else source)
    return total


@case("message races", "deadlock")
@on_devices
def wildcard_takes_the_wrong_message(bug):
    if pdev.rank():
        return pdev.send(pdev.rank(), 0)
    return pdev.recv(None if bug else 1), pdev.recv(2)


@case("reliance on buffering", "buffering", devices=2)
@on_devices
def both_send_first(bug):
    if not bug:
        return pdev.shift(np.ones(1))
    pdev.send(np.ones(1), 1 - pdev.rank())
    return pdev.recv()


@case("reliance on buffering", "buffering", devices=2)
@on_devices
def tags_read_backwards(bug):
    if pdev.rank():
        return [pdev.send(1, 0, tag=tag) for tag in "ab"]
    return [pdev.recv(1, tag=tag) for tag in ("ba" if bug else "ab")]


@case("reliance on buffering", "buffering", devices=2)
@on_devices
def message_across_a_barrier(bug):
    if pdev.rank():
        pdev.send(1, 0)
    elif not bug:
        pdev.recv(1)
    pdev.barrier()
    if bug and not pdev.rank():
        pdev.recv(1)


@case("shared state", "nondeterminism", preempt="lines")
def lost_update(device, bug):
    total, lock = [0], contextlib.nullcontext() if bug else threading.Lock()

    def add():
        with lock:
            before = total[0]
            total[0] = before + 1

    device.execute(add)
    return total


@case("shared state", "error", preempt="lines")
def check_then_take(device, bug):
    jobs, lock = ["only"], contextlib.nullcontext() if bug else threading.RLock()

    def take():
        with lock:
            if jobs:
                jobs.pop()

    device.execute(take)


@case("shared state", "error")
def sleep_for_a_barrier(device, bug):
    shared = {}

    def step():
        if pdev.rank() == 0:
            shared["table"] = 7
        pdev.sleep(0.005) if bug else pdev.barrier()
        return shared["table"]

    return device.collect(step)


@case("mean of means", "device_count", same_across_devices=True)
def mean_of_means(device, bug):
    def mean(x):
        return pdev.all_reduce(x.mean(), "mean", weight=None if bug else len(x))

    return device.execute(mean, device.split(np.arange(10.0)))


@case("mean of means", "device_count", same_across_devices=True)
def centred_on_the_local_mean(device, bug):
    def centre(x):
        return x - (x.mean() if bug else pdev.all_reduce(x.sum()) / 10)

    return device.execute(centre, device.split(np.arange(10.0)))


@case("replica drift", "mismatch")
@on_devices
def weights_drawn_on_each_device(bug):
    weights = pdev.rng().random(3)
    pdev.assert_replicated(weights if bug else pdev.broadcast(weights))


@case("replica drift", "device_count", same_across_devices=True)
def gradient_not_reduced(device, bug):
    def update(w, x):
        return w - 0.1 * (x.sum() if bug else pdev.all_reduce(x.sum()))

    return device.execute(update, device.replicate(np.ones(2)), device.split(np.arange(6.0)))


@case("swallowed failures", "recovery", faults=True)
def failed_step_skipped(device, bug):
    total = 0
    for _ in range(2):
        with contextlib.suppress(Exception if bug else KeyError):
            total += device.collect(lambda: pdev.all_reduce(1))[0]
    return total


@case("swallowed failures", "recovery", faults=True)
def retry_applies_twice(device, bug):
    def step(w):
        w[pdev.rank()] += 1
        pdev.barrier()

    weights = [0] * len(device)
    for _ in range(2):
        trial = weights if bug else list(weights)
        with contextlib.suppress(Exception):
            device.execute(partial(step, trial))
            return trial
    raise RuntimeError("it failed twice")


@case(DEEP, "error")
@on_devices
def strict_alternation(bug):
    if pdev.rank():
        return [pdev.send(pdev.rank(), 0) for _ in range(3)]
    order = [pdev.recv(None if bug else source) for source in (1, 1, 1, 2, 2, 2)]
    assert order != [1, 2, 1, 2, 1, 2]
    return None


@case(DEEP, "error")
def overtaken_in_both_steps(device, bug):
    def step():
        if pdev.rank():
            return pdev.send(pdev.rank(), 0)
        return [pdev.recv(None if bug else source) for source in (1, 2)]

    assert [device.collect(step)[0] for _ in range(2)] != [[2, 1], [2, 1]]


@case(DEEP, "error", devices=2, preempt="lines")
def flag_down_on_both_sides_of_a_read(device, bug):
    state = {"busy": False, "value": "old"}
    lock = contextlib.nullcontext() if bug else threading.Lock()

    def step():
        with lock:
            if pdev.rank():
                state.update(busy=True, value="half written")
                state.update(busy=False, value="new")
            elif not state["busy"]:
                value = state["value"]
                assert state["busy"] or value != "half written"

    device.execute(step)
