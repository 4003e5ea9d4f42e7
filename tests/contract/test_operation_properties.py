"""Seeded random programs of started and blocking calls, against the same calls all blocking."""

import random
from typing import NamedTuple

import numpy as np
import pytest

import parallel_device as pdev
from tests.contract.arrays import LARGE, assert_same

MESH = {"dp": 2, "tp": 2}
COLLECTIVES = "all_reduce scan reduce_scatter broadcast all_gather gather all_to_all shift halo"


class PlantedError(Exception):
    pass


class Line(NamedTuple):
    """One call of one device."""

    call: object
    args: tuple
    options: dict


def random_program(seed):
    """Each device's lines. They follow one common order, so that blocking they cannot deadlock."""
    rng, program = random.Random(seed), [[] for _ in range(4)]
    for number in range(rng.randint(1, 25)):
        length = LARGE // 2 if rng.random() < 0.01 else rng.randint(1, 5)
        xs = np.random.default_rng([seed, number]).normal(size=(4, length))
        if rng.random() < 0.3:
            source, to, tag = rng.randrange(4), rng.randrange(4), rng.choice([0, 1, "a"])
            program[source].append(Line(pdev.send, (xs[source], to), {"tag": tag}))
            program[to].append(Line(pdev.recv, (source,), {"tag": rng.choice([tag, pdev.ANY_TAG])}))
            continue
        call = getattr(pdev, rng.choice(COLLECTIVES.split()))
        over = rng.choice([None, "dp", "tp", rng.sample(range(4), rng.randint(1, 4))])
        for rank in over if isinstance(over, list) else range(4):
            program[rank].append(Line(call, (xs[rank],), {"over": over}))
    return program


def run_blocking(program):
    return [line.call(*line.args, **line.options) for line in program[pdev.rank()]]


def run_overlapped(program, seed, plant=lambda moment: None):
    """Start most lines, and finish them later, in any order and by any means."""
    rng, results, pending = random.Random(f"{seed} {pdev.rank()}"), {}, {}

    def finish_one():
        numbers, means = list(pending), rng.choice(["wait", "wait_any", "done"])
        number = rng.choice(numbers)
        if means == "wait_any":
            number = numbers[pdev.wait_any(list(pending.values()))]
        while means == "done" and not pending[number].done():
            pass
        results[number] = pending.pop(number).wait()

    for number, line in enumerate(program[pdev.rank()]):
        plant(number)
        if rng.random() < 0.75:
            pending[number] = pdev.start(line.call, *line.args, **line.options)
        else:
            results[number] = line.call(*line.args, **line.options)
        while pending and rng.random() < 0.3:
            finish_one()
    plant(len(program[pdev.rank()]))
    while pending:
        finish_one()
    return [results[number] for number in sorted(results)]


def test_overlap_changes_no_value(make_device, eager_switching):
    device = make_device(MESH)
    for seed in range(80):
        program = random_program(seed)
        expected = device.collect(lambda p=program: run_blocking(p))
        assert_same(device.collect(lambda p=program, s=seed: run_overlapped(p, s)), expected, seed)


def test_the_caller_gets_the_planted_error(make_device, eager_switching):
    def run(seed):
        program, rng = random_program(seed), random.Random(seed)
        rank = rng.randrange(4)
        place = rank, rng.randint(0, len(program[rank]))

        def plant(number):
            if (pdev.rank(), number) == place:
                raise PlantedError(seed)

        run_overlapped(program, seed, plant)

    device = make_device(MESH)
    for seed in range(100, 180):
        with pytest.raises(PlantedError, match=str(seed)) as caught:
            device.execute(run, seed)
        states = [outcome.state for outcome in pdev.outcomes(caught.value)]
        assert states.count("failed") == 1 and "running" not in states, seed


def test_a_missing_call_is_reported_and_never_hangs(make_device, eager_switching):
    def run(seed):
        program = random_program(seed)
        for rank in range(4):  # which all wait for in the end, and one leaves out
            program[rank].append(Line(pdev.all_reduce, (1,), {"label": "last"}))
        program[seed % 4].pop()
        run_overlapped(program, seed)

    device = make_device(MESH)
    for seed in range(200, 240):
        with pytest.raises(pdev.DeadlockError, match=f"CPU:{seed % 4} has returned"):
            device.execute(run, seed)
