"""Maps under the stress runner, which also switches devices within a generator or an operator."""

import numpy as np

import parallel_device as pdev
from parallel_device.stress import explore


def numbers():
    for number in range(4):
        square = number * number
        yield square


def joined(a, b):
    a.extend(b)
    return a


def test_no_schedule_changes_the_result_of_a_map():
    def program(device):
        x = np.arange(5.0) ** 2
        return (
            device.map_tasks(lambda number: number + pdev.rng().random(), numbers()),
            device.map_reduce(np.ndarray.tolist, x, op=joined),
            device.map(np.gradient, x, out=x, halo=1, chunk_rows=1),
        )

    report = explore(
        program, devices=3, runs=30, preempt="lines", faults=True, same_across_devices=True
    )
    assert report.ok, report


def test_tasks_that_share_a_list_are_found_out():
    def program(device):
        seen = []
        return device.map_tasks(lambda number: seen.append(number) or len(seen), numbers())

    report = explore(program, devices=2, runs=30, preempt="lines")
    assert [failure.kind for failure in report.failures] == ["nondeterminism"]
