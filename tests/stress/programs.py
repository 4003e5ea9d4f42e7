"""Small programs with one bug each. With `bug=False`, each is its own correct twin."""

import contextlib
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import parallel_device as pdev
from parallel_device.stress import explore


class Case(NamedTuple):
    family: str
    kind: str
    options: dict
    buggy: Callable
    twin: Callable
    shares_state: bool

    def proof(self):
        """How many runs it takes to prove the twin, or "no"."""
        if self.shares_state:
            return "no"
        report = explore(self.twin, exhaustive=True, **self.options)
        report.check()
        return report.runs if report.complete else "no"


CASES = {}
DEEP = "two or more switches"


def case(family, kind, devices=3, shares_state=False, **options):
    def register(program):
        pair = partial(program, bug=True), partial(program, bug=False)
        shares = shares_state or "preempt" in options
        CASES[program.__name__] = Case(family, kind, {"devices": devices, **options}, *pair, shares)
        return program

    return register


def on_devices(step):
    """The program that runs `step(bug)` once."""

    def program(device, bug):
        return device.collect(lambda: step(bug))

    program.__name__ = step.__name__
    return program


@case("invalid parameter", "error")
@on_devices
def root_past_the_end(bug):
    return pdev.broadcast(pdev.rank(), root=pdev.size() if bug else pdev.size() - 1)


@case("invalid parameter", "error")
@on_devices
def neighbour_past_the_end(bug):
    if bug or pdev.rank() + 1 < pdev.size():
        pdev.send(1, pdev.rank() + 1)
    return pdev.recv(pdev.rank() - 1) if pdev.rank() else None


@case("resource leak", "mismatch")
@on_devices
def sends_never_waited_for(bug):
    sending = pdev.start(pdev.send, 1, (pdev.rank() + 1) % pdev.size())
    return pdev.recv(), None if bug else sending.wait()


@case("resource leak", "mismatch")
@on_devices
def slower_reply_left_open(bug):
    if pdev.rank():
        return pdev.send("the same", 0)
    replies = [pdev.start(pdev.recv, source) for source in (1, 2)]
    first = replies.pop(pdev.wait_any(replies)).wait()
    if replies[0].done() or not bug:
        replies[0].wait()
    return first


@case("request life cycle", "error", devices=2)
def waited_for_in_the_next_step(device, bug):
    def begin():
        summing = pdev.start(pdev.all_reduce, 1)
        total = summing.wait()
        return lambda: summing.wait() if bug else total

    later = device.collect(begin)
    return device.collect(lambda: later[pdev.rank()]())


@case("request life cycle", "error", devices=2, sends="buffered")
@on_devices
def cancelled_and_then_waited_for(bug):
    if pdev.rank():
        pdev.send("sent long ago", 0)
    pdev.barrier()
    if pdev.rank():
        return None
    receiving = pdev.start(pdev.recv, 1)
    return pdev.recv(1) if receiving.cancel() and not bug else receiving.wait()


@case("local concurrency", "shared_write")
@on_devices
def gradient_zeroed_while_it_is_summed(bug):
    gradient = np.ones(2)
    summing = pdev.start(pdev.all_reduce, gradient if bug else gradient.copy())
    gradient[:] = 0
    return summing.wait()


@case("local concurrency", "shared_write")
@on_devices
def out_scaled_before_the_wait(bug):
    total = np.zeros(2)
    summing = pdev.start(pdev.all_reduce, np.ones(2), out=total)
    pdev.barrier() if bug else summing.wait()
    total /= pdev.size()
    summing.wait()
    return total


@case("parameter matching", "mismatch")
def uneven_shards_summed(device, bug):
    rows = device.split(np.arange(10.0))
    return device.execute(lambda x: pdev.all_reduce(x if bug else x.sum()), rows)


@case("parameter matching", "mismatch")
@on_devices
def integer_zero_on_one_device(bug):
    nothing = 0 if bug else 0.0
    return pdev.all_reduce(np.array([0.5 if pdev.rank() else nothing]))


@case("parameter matching", "mismatch")
@on_devices
def each_its_own_root(bug):
    return pdev.broadcast(pdev.rank(), root=pdev.rank() if bug else 0)


@case("call ordering", "mismatch")
@on_devices
def gradients_in_two_orders(bug):
    names = ["w", "b"] if pdev.rank() else ["b", "w"]
    return {name: pdev.all_reduce(1.0, label=name) for name in (names if bug else sorted(names))}


@case("call ordering", "deadlock")
@on_devices
def everybody_receives_first(bug):
    after = (pdev.rank() + 1) % pdev.size()
    if pdev.rank() == 0 and not bug:
        pdev.send(0, after)
        return pdev.recv()
    got = pdev.recv()
    pdev.send(got + 1, after)
    return got


@case("call ordering", "deadlock")
def one_batch_fewer(device, bug):
    def train(batches):
        count = len(batches) if bug else pdev.all_reduce(len(batches), "max")
        return sum(pdev.all_reduce(batches[i : i + 1].sum()) for i in range(count))

    return device.execute(train, device.split(np.arange(4.0)))


@case("call ordering", "deadlock")
@on_devices
def only_the_logger_reduces(bug):
    return pdev.all_reduce(1.0) if pdev.rank() == 0 or not bug else None


@case("call ordering", "mismatch")
@on_devices
def last_message_unread(bug):
    if pdev.rank():
        return pdev.send(1, 0)
    return [pdev.recv(source) for source in range(1, pdev.size() - bug)]


@case("message race", "error")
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


@case("message race", "nondeterminism")
@on_devices
def results_in_arrival_order(bug):
    if pdev.rank():
        return pdev.send(pdev.rank(), 0)
    return [pdev.recv(None if bug else source) for source in (1, 2)]


@case("message race", "nondeterminism", devices=4)
@on_devices
def floats_summed_as_they_come(bug):
    if pdev.rank():
        return pdev.send([1e16, -1e16, 1.0][pdev.rank() - 1], 0)
    total = 0.0
    for source in 1, 2, 3:
        total += pdev.recv(None if bug else source)
    return total


@case("message race", "deadlock")
@on_devices
def wildcard_takes_the_wrong_message(bug):
    if pdev.rank():
        return pdev.send(pdev.rank(), 0)
    return pdev.recv(None if bug else 1), pdev.recv(2)


@case("message race", "error")
@on_devices
def stop_overtakes_the_data(bug):
    if pdev.rank() == 0:
        return pdev.send("data", 2), pdev.send("go", 1)
    if pdev.rank() == 1:
        return pdev.recv(0), pdev.send("stop", 2)
    assert [pdev.recv(None if bug else source) for source in (0, 1)] == ["data", "stop"]
    return None


@case("message race", "mismatch", sends="buffered")
@on_devices
def drained_after_a_barrier(bug):
    if pdev.rank():
        pdev.send(pdev.rank(), 0)
    left = pdev.all_reduce(int(pdev.rank() > 0))
    total = 0
    while pdev.rank() == 0 and (pdev.probe(block=False) if bug else left):
        total, left = total + pdev.recv(), left - 1
    return total


@case("buffering hazard", "buffering", devices=2)
@on_devices
def both_send_first(bug):
    if not bug:
        return pdev.shift(np.ones(1))
    pdev.send(np.ones(1), 1 - pdev.rank())
    return pdev.recv()


@case("buffering hazard", "buffering", devices=2)
@on_devices
def tags_read_backwards(bug):
    if pdev.rank():
        return [pdev.send(1, 0, tag=tag) for tag in "ab"]
    return [pdev.recv(1, tag=tag) for tag in ("ba" if bug else "ab")]


@case("buffering hazard", "buffering", devices=2)
@on_devices
def message_across_a_barrier(bug):
    if pdev.rank():
        pdev.send(1, 0)
    elif not bug:
        pdev.recv(1)
    pdev.barrier()
    if bug and not pdev.rank():
        pdev.recv(1)


@case("global concurrency", "nondeterminism", preempt="lines")
def lost_update(device, bug):
    total, lock = [0], contextlib.nullcontext() if bug else threading.Lock()

    def add():
        with lock:
            before = total[0]
            total[0] = before + 1

    device.execute(add)
    return total


@case("global concurrency", "error", preempt="lines")
def check_then_take(device, bug):
    jobs, lock = ["only"], contextlib.nullcontext() if bug else threading.RLock()

    def take():
        with lock:
            if jobs:
                jobs.pop()

    device.execute(take)


@case("global concurrency", "error", shares_state=True)
def sleep_for_a_barrier(device, bug):
    shared = {}

    def step():
        if pdev.rank() == 0:
            shared["table"] = 7
        pdev.sleep(0.005) if bug else pdev.barrier()
        return shared["table"]

    return device.collect(step)


@case("global concurrency", "shared_write")
@on_devices
def shared_result_counted_into(bug):
    counts = pdev.all_reduce(np.ones(3))
    counts = counts if bug else counts.copy()
    np.add.at(counts, pdev.rank(), 1)
    return counts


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


@case("recovery", "recovery", faults=True)
def failed_step_skipped(device, bug):
    total = 0
    for _ in range(2):
        with contextlib.suppress(Exception if bug else KeyError):
            total += device.collect(lambda: pdev.all_reduce(1))[0]
    return total


@case("recovery", "recovery", faults=True, shares_state=True)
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


@case("recovery", "recovery", devices=2, faults=True, runs=20)
def state_saved_in_two_places(device, bug):
    with tempfile.TemporaryDirectory() as folder:
        parts = [["total"], ["done"]] if bug else [["total", "done"]]

        def save():
            for names in parts:
                device.save(f"{folder}/{names[0]}", {name: state[name] for name in names})

        state = {"total": 0, "done": 0}
        save()
        while state["done"] < 2:
            try:
                state["total"] += device.collect(pdev.all_reduce, 1)[0]
                state["done"] += 1
                save()
            except Exception:
                for names in parts:
                    state |= device.load(f"{folder}/{names[0]}")
        return state


@case("recovery", "recovery", devices=2, faults=2)
def backup_spoilt_by_the_first_recovery(device, bug):
    backup, losses = [], []
    while len(losses) < 2:
        try:
            losses.append(0)
            losses[-1] += device.collect(pdev.all_reduce, 1)[0]
            backup = list(losses)
        except Exception:
            losses = backup if bug else list(backup)
    return losses


@case("work stealing", "error")
@on_devices
def last_task_done_twice(bug):
    if pdev.rank():
        pdev.send("any to spare?", 0)
        return pdev.all_reduce(pdev.recv(0))
    tasks, total, thieves = [1, 10, 100], 0, 2

    def serve():
        thief, _ = pdev.recv(with_source=True)
        pdev.send(tasks.pop() if tasks else 0, thief)
        return thieves - 1

    while tasks:
        task = tasks[0] if bug else tasks.pop(0)
        if thieves and pdev.probe(block=False):
            thieves = serve()
        total += task
        del tasks[:bug]
    while thieves:
        thieves = serve()
    assert pdev.all_reduce(total) == 111
    return 111


@case("termination detection", "mismatch", sends="buffered")
@on_devices
def token_passes_work_in_flight(bug):
    """A token goes round until nobody has been active. The twin also counts messages."""
    rank, after = pdev.rank(), (pdev.rank() + 1) % pdev.size()
    was_active, in_flight, done = False, 0, 0
    if rank == 0:
        pdev.send(("work",), 2)
        was_active, in_flight = True, 1
        pdev.send(("token", False, 0), after)
    while (message := pdev.recv())[0] != "stop":
        if message[0] == "work":
            was_active, in_flight, done = True, in_flight - 1, done + 1
            continue
        is_dirty, count = message[1] or was_active, message[2] + in_flight
        was_active = False
        if rank:
            pdev.send(("token", is_dirty, count), after)
        else:
            goes_on = is_dirty or (count and not bug)
            pdev.send(("token", False, 0) if goes_on else ("stop",), after)
    if rank:
        pdev.send(("stop",), after)
    return done


@case("parameter server", "nondeterminism")
@on_devices
def fast_worker_counts_twice(bug):
    weight = 1
    if pdev.rank():
        for _ in range(2):
            pdev.send(pdev.rank() * weight, 0)
            weight = pdev.recv(0)
        return None
    for _ in range(2):
        total, waiting = 0, []
        for _ in range(2):
            worker, gradient = pdev.recv(with_source=True)
            total += gradient
            pdev.send(weight, worker) if bug else waiting.append(worker)
        weight = 2 * weight + total
        for worker in waiting:
            pdev.send(weight, worker)
    return weight


@case("interleaved pipeline", "nondeterminism", devices=2)
@on_devices
def chunks_share_one_tag(bug):
    """Four stages alternate between two devices. Each takes up whichever microbatch has come."""
    rank, sends, outputs = pdev.rank(), [], {}
    work = [(stage, micro) for stage in (rank, rank + 2) for micro in (0, 1)]

    def tag(stage, micro):
        return 0 if bug else f"{stage} {micro}"

    def forward(stage, micro, x):
        if stage == 3:
            outputs[micro] = 10 * x + stage
        else:
            sends.append(pdev.start(pdev.send, 10 * x + stage, 1 - rank, tag=tag(stage + 1, micro)))

    inputs = {each: pdev.start(pdev.recv, 1 - rank, tag=tag(*each)) for each in work if each[0]}
    for stage, micro in work:
        if (2, 0) in inputs and micro and inputs[2, 0].done():  # finish old work before new
            forward(2, 0, inputs.pop((2, 0)).wait())
        if stage == 0:
            forward(stage, micro, micro + 5)
        elif (stage, micro) in inputs:
            forward(stage, micro, inputs.pop((stage, micro)).wait())
    for sending in sends:
        sending.wait()
    return outputs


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
