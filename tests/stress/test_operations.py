"""Bugs that only programs with started operations can have, and their correct twins."""

import numpy as np
import pytest

import parallel_device as pdev
from parallel_device.stress import explore, replay


def changes_what_it_has_lent(bug):
    x = np.ones(2)
    summing = pdev.start(pdev.all_reduce, x if bug else x.copy())
    x += pdev.rank()
    return summing.wait()


def counts_on_the_order_of_wait_any(bug):
    if pdev.rank():
        return pdev.send(pdev.rank(), 0)
    receives = [pdev.start(pdev.recv, source) for source in (1, 2)]
    values = [receives.pop(pdev.wait_any(receives)).wait() for _ in range(2)]
    return values if bug else sorted(values)


def counts_on_done(bug):
    summing = pdev.start(pdev.all_reduce, 1)
    while not summing.done() and not bug:
        pass
    return summing.done(), summing.wait()


def counts_on_cancel(bug):
    if pdev.rank() == 1:
        pdev.send("late", 0)
    if pdev.rank():
        return None
    receiving = pdev.start(pdev.recv, 1)
    return pdev.recv(1) if receiving.cancel() or bug else receiving.wait()


def probes_one_message_and_takes_another(bug):
    if pdev.rank():
        return pdev.send(np.zeros(pdev.rank()), 0, tag=pdev.rank())
    for source in range(1, pdev.size()):
        while (found := pdev.probe(tag=pdev.ANY_TAG, block=False)) is None:
            pass
        assert pdev.recv(source if bug else found.source, tag=pdev.ANY_TAG).nbytes == found.nbytes
    return None


def waits_for_its_send_first(bug):
    sending = pdev.start(pdev.send, 1, (pdev.rank() + 1) % pdev.size())
    return (sending.wait(), pdev.recv()) if bug else (pdev.recv(), sending.wait())


STEPS = {
    changes_what_it_has_lent: "shared_write",
    counts_on_the_order_of_wait_any: "nondeterminism",
    counts_on_done: "nondeterminism",
    counts_on_cancel: "deadlock",
    probes_one_message_and_takes_another: "error",
    waits_for_its_send_first: "buffering",
}


@pytest.mark.parametrize("step", STEPS)
def test_the_bug_is_found_and_its_token_replays(step):
    def program(device):
        return device.collect(step, True)

    failure = explore(program, devices=3, runs=40).failures[0]
    assert (failure.kind, failure.confirmed) == (STEPS[step], True)
    with pytest.raises(type(failure.error)):
        replay(program, failure.token)


@pytest.mark.parametrize("step", STEPS)
def test_its_twin_passes(step):
    report = explore(lambda device: device.collect(step, False), devices=3, runs=40)
    assert (report.ok, list(report.warnings)) == (True, [])
