"""Trying every schedule of a scenario within bounds, and helpers for writing scenarios."""

import gc
from collections import Counter

from tests.interleavings.schedule import Schedule, Thread


class FoundError(AssertionError):
    """A schedule under which the scenario fails. The failure is its `__cause__`."""

    def __init__(self, run, number, preemptions):
        story = "\n".join(f"  {line}" for line in run.story)
        super().__init__(
            f"schedule {number} fails, with {preemptions} preemption(s): picks={run.picks}\n"
            f"{story}\n{type(run.failure).__name__}: {run.failure}"
        )
        self.preemptions = preemptions


def explore(scenario, bounds):
    """Count the schedules by what `scenario` returns, or raise `FoundError`."""
    gc.disable()  # or finalizers would run at points that no schedule fixes
    try:
        Schedule({}, bounds).run(scenario)  # fills whatever is cached on first use
        outcomes = _explore(scenario, bounds)
    finally:
        gc.enable()
    assert outcomes.total() > 1, "the scenario has only one schedule, so nothing was searched"
    return outcomes


def _explore(scenario, bounds):
    outcomes = Counter()
    # By preemptions spent, so that the first failure is one of the simplest.
    pending = [[({}, [])]] + [[] for _ in range(bounds.preemptions)]
    for spent, stack in enumerate(pending):
        while stack:
            picks, earlier = stack.pop()
            run = Schedule(picks, bounds).run(scenario)
            outcomes[run.outcome] += 1
            if run.failure is not None:
                replay = Schedule(picks, bounds, narrate=True).run(scenario)
                raise FoundError(replay, outcomes.total(), spent) from run.failure
            fixed = max(picks, default=-1) + 1
            assert run.choices[:fixed] == earlier[:fixed], "the scenario does not repeat itself"
            for number, choice in enumerate(run.choices[fixed:], fixed):
                for pick in range(1, len(choice.threads)):
                    cost = pick >= choice.free
                    pending[spent + cost].append((picks | {number: pick}, run.choices))
            if outcomes.total() % 100 == 0:
                gc.collect(0)
    return outcomes


def together(*functions):
    """Run the first function here and each other on a new thread, and return all their results."""
    results = [None] * len(functions)

    def call(index):
        results[index] = functions[index]()

    threads = [Thread(target=call, args=(i,), name=f"rival {i}") for i in range(1, len(functions))]
    for thread in threads:
        thread.start()
    call(0)
    for thread in threads:
        thread.join()
    return tuple(results)


def attempt(function, *errors):
    """The result of `function()`, or the class of its error if that is among `errors`."""
    try:
        return function()
    except errors as error:
        return type(error)
