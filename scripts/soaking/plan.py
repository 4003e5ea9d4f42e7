"""One random step: what it does, what goes wrong in it, and how it may end."""

import threading
import time

import numpy as np

import parallel_device as pdev
from soaking.operations import OPERATIONS, SUBGROUP, alike

SMALL, LARGE = 24, 24 * 3000  # elements; any of our device counts divides them
LARGE_CHANCE = 0.005
BACKGROUND_CHANCE = 0.25  # of a reduction that is open throughout, and so when a fault strikes
LONGEST_DELAY = 0.002  # about as long as a step, so that it may end at any stage of one
STALL_SECONDS = 1.5  # on MPI; a step that has timed out gives up on a device sooner

# What one device does, with its weight and the errors that it explains.
FAULTS = {
    None: (70, ()),
    "raises": (12, ()),
    "cancels, then raises": (3, ()),
    "cancels": (5, (pdev.CancelledError,)),
    "returns early": (5, (pdev.DeadlockError, pdev.MismatchError)),
    "disagrees": (2, (pdev.MismatchError,)),
    "sleeps": (5, ()),
    "stalls": (0.02, ()),  # and so is abandoned, which takes a while
}
REMOTE_FAULTS = {name: fault for name, fault in FAULTS.items() if "cancels" not in (name or "")}
# What races with it from outside.
RIVALS = {
    None: (74, ()),
    "timeout": (12, (pdev.DeadlineExceededError,)),
    "manager": (10, (pdev.CancelledError,)),
    "future": (4, (pdev.CancelledError,)),
}


class SoakError(Exception):
    """The library has broken a promise."""


class PlantedError(Exception):
    """What a device raises on purpose."""


class Plan:
    """The host makes it, devices run it, and the host judges it once the step is over."""

    faults, large, large_chance, longest_delay = FAULTS, LARGE, LARGE_CHANCE, LONGEST_DELAY

    def __init__(self, random, size, variable, host):
        self.variable, self.host = variable, host
        self.names = random.choices(list(OPERATIONS), k=random.randint(1, 3))
        length = self.large if random.random() < self.large_chance else SMALL
        numbers = np.random.default_rng(random.getrandbits(64))
        self.inputs = numbers.integers(1 << 40, size=(len(self.names), size, length))
        self.has_background = random.random() < BACKGROUND_CHANCE
        self.amount = random.randrange(1, 1000)
        self.fault, self.rival = _draw(random, self.faults), _draw(random, RIVALS)
        if self.fault in ("sleeps", "stalls"):
            self.rival = (
                "timeout" if self.fault == "stalls" else random.choice(["timeout", "manager"])
            )
        self.victim = random.randrange(size)
        # It may fail after the last operation, but to return there would be no fault.
        self.moment = random.randrange(len(self.names) + (self.fault != "returns early"))
        is_alone = len(alike(self.victim, size)) == 1
        if (
            self.fault == "returns early"
            and is_alone
            and {*self.names[self.moment :]} == {SUBGROUP}
        ):
            self.fault = None  # nobody would miss it
        self.delay = random.random() * self.longest_delay
        self.manager = pdev.CancellationManager()
        self.over = threading.Event() if self.fault == "stalls" else None
        self.planted = None  # set by the victim

    def __str__(self):
        fault = f"rank {self.victim} {self.fault} at {self.moment}" if self.fault else "no fault"
        names = f"{self.names}{' over a started all_reduce' * self.has_background}"
        return f"{names} on {self.inputs.shape[1:]}, {fault}, racing with {self.rival}"

    @property
    def options(self):
        timeout = self.delay if self.rival == "timeout" else None
        return {"timeout": timeout, "cancellation": self.manager}

    def run(self):
        """On each device: add to the variable, then run the operations."""
        rank = pdev.rank()
        before = self.variable.value[self.host]
        self.variable.assign_add(self.amount * (np.arange(2) == self.host))
        results = []
        lent = self.inputs[0, rank].copy()
        try:
            background = self.has_background and pdev.start(pdev.all_reduce, lent, out=lent)
            for moment in range(len(self.names) + 1):
                if self.fault and (rank, moment) == (self.victim, self.moment):
                    self._misbehave()
                    if self.fault == "returns early":
                        break
                if moment < len(self.names):
                    results.append(OPERATIONS[self.names[moment]].run(self.inputs[moment, rank]))
            if background:
                background.wait()
            if self.fault == "disagrees":
                pdev.all_reduce(self.inputs[0, rank, int(rank == self.victim) :])
        except pdev.Cancelled:
            if self.fault == "raises" and self.rival is None and self.amount % 2:
                raise OSError("a sibling's clean-up failed too") from None
            raise
        return before, results, lent

    def _misbehave(self):
        if self.fault.startswith("cancels"):
            self.manager.start_cancel()
        if self.fault.endswith("raises"):
            self.planted = PlantedError()
            raise self.planted
        if self.fault == "sleeps":
            pdev.sleep(1e6)
        if self.fault == "stalls":
            self.over.wait()

    def judge_results(self, results, total):
        """Check a step that succeeded. `total` is what its host's earlier successes added up to."""
        if self.fault:
            raise SoakError(f"masked error: the step succeeded: {self}")
        if len(results) != self.inputs.shape[1]:
            raise SoakError(f"wrong value: {len(results)} results: {self}")
        for rank, (before, values, lent) in enumerate(results):
            if before != total:
                raise SoakError(f"wrong variable: {before} on rank {rank}, not {total}: {self}")
            for name, inputs, value in zip(self.names, self.inputs, values, strict=True):
                if not np.array_equal(value, OPERATIONS[name].oracle(inputs, rank)):
                    raise SoakError(f"wrong value: from {name} on rank {rank}: {self}")
            if self.has_background and not np.array_equal(lent, self.inputs[0].sum(0)):
                raise SoakError(f"wrong value: in a lent buffer on rank {rank}: {self}")

    def judge_error(self, error):
        """Check a step that failed, and return whether a device was abandoned in it."""
        abandoned = [outcome.state == "running" for outcome in pdev.outcomes(error)]
        planted, self.planted = self.planted, None
        if planted is not None and not (abandoned and abandoned[self.victim]):
            if error is not planted:
                raise SoakError(f"masked error: got {error!r}: {self}") from error
        elif not isinstance(error, FAULTS[self.fault][1] + RIVALS[self.rival][1]):
            raise SoakError(f"unexplained error: got {error!r}: {self}") from error
        if self.over is not None:
            self.over.set()
        return any(abandoned)


class RemotePlan(Plan):
    """On MPI, where devices have copies of it, and so can neither cancel nor tell what they did."""

    faults = REMOTE_FAULTS
    large, large_chance = 24 * 200, 0.2  # which is enough to travel apart from the headers
    longest_delay = 0.01

    def __getstate__(self):
        return vars(self) | {"manager": None, "over": None}

    def _misbehave(self):
        if self.fault == "raises":
            raise PlantedError(self.amount)
        if self.fault == "stalls":
            time.sleep(STALL_SECONDS)
        else:
            super()._misbehave()

    def judge_error(self, error):
        for outcome in pdev.outcomes(error):
            if isinstance(outcome.error, PlantedError):
                if (self.fault, outcome.error.args) != ("raises", (self.amount,)):
                    raise SoakError(f"stale error: got {outcome.error!r}: {self}") from error
                self.planted = outcome.error
        return super().judge_error(error)


def _draw(random, table):
    return random.choices(list(table), [weight for weight, _ in table.values()])[0]
