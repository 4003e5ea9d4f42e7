"""Deciding whether a run failed, and in which way."""

from dataclasses import replace

from device_thread.errors import DeadlockError, FailedPreconditionError, MismatchError, brief, chain
from parallel_device.runtime.failures import outcomes
from parallel_device.simulation.faults import InjectedFault
from parallel_device.stress import comparing
from parallel_device.stress.controller import Shape
from parallel_device.stress.report import Failure
from parallel_device.stress.running import Run, Runner
from parallel_device.stress.strategies import STRATEGIES
from parallel_device.stress.trial import HOST, Seeded, Trial
from parallel_device.stress.writes import WriteWatch

_BUFFERED_TRIES = 21


class Checker:
    """Runs trials, and compares them with the plain runs, which it keeps."""

    def __init__(self, runner: Runner, same_across_devices: bool) -> None:
        self.runner = runner
        self.same_across_devices = same_across_devices
        self._plain: dict[Trial, Run] = {}
        self._unrepeatable: set[Trial] = set()  # plain trials that do not repeat
        self._racy: dict[Trial, bool] = {}  # by plain trial, whether it can deadlock with buffers

    def plain_run(self, trial: Trial) -> Run:
        """The run that `trial` is compared with."""
        plain = trial.plain()
        if plain not in self._plain:
            self._plain[plain] = self.runner.run(plain, writes=WriteWatch.for_a_first_run())
        return self._plain[plain]

    def check(self, trial: Trial, expected: Shape | None = None) -> tuple[Run, Failure | None]:
        """Run a trial, and say what is wrong with it."""
        plain = self.plain_run(trial)
        is_hung = trial == plain.trial and plain.timed_out  # a hang is not waited for twice
        run = plain if is_hung else self.runner.run(trial, expected)
        return run, self.judge(run)

    def judge(self, run: Run) -> Failure | None:
        """What is wrong with a run."""
        plain = self.plain_run(run.trial)
        if run.seen.hang is not None:
            assert run.error is not None
            return Failure("hang", run.error)
        # An array that outlives a run may change only in the first.
        if run.trial == plain.trial and plain.seen.writes.found:
            return self._shared_write(plain)
        if run.seen.writes.found:
            return self._shared_write(run)
        if run.seen.injected:
            return self._recovery(run, plain)
        if run.error is not None:
            return self._raised(run, run.error)
        return self._nondeterminism(run, plain) or self._device_count(run)

    def _shared_write(self, run: Run) -> Failure:
        writes = run.seen.writes
        if writes.is_loan and isinstance(run.error, FailedPreconditionError):
            return Failure("shared_write", run.error)  # the wait has said it all
        if writes.suspect is not None:  # only the step is known, so look more closely
            closer = WriteWatch(suspects=[writes.suspect])
            self.runner.run(run.trial, writes=closer)
            writes = closer if closer.found else writes
        error = FailedPreconditionError(writes.found)
        error.__cause__ = run.error
        return Failure("shared_write", error)

    def _raised(self, run: Run, error: BaseException) -> Failure:
        if isinstance(error, MismatchError):
            return Failure("mismatch", error)
        if not isinstance(error, DeadlockError):
            return Failure("error", error)
        if run.trial.buffered or self._deadlocks_with_buffers(run.trial):
            return Failure("deadlock", error)
        outcomes.add_note(
            error,
            "This happens only when send waits for its recv, as it does for large "
            "messages. Let one side receive first.",
        )
        return Failure("buffering", error)

    def _deadlocks_with_buffers(self, trial: Trial) -> bool:
        """Buffers change where a schedule leads, so a race could slip past a single try."""

        def deadlocks(other: Trial) -> bool:
            return isinstance(self.runner.run(replace(other, buffered=True)).error, DeadlockError)

        plain = trial.plain()
        if plain not in self._racy:
            length = max(1, self.plain_run(plain).seen.controller.choices)
            others = (
                replace(plain, schedule=Seeded(n % len(STRATEGIES), n, length), late=n % 3 == 2)
                for n in range(_BUFFERED_TRIES)
            )
            self._racy[plain] = any(map(deadlocks, others))
        return self._racy[plain] or deadlocks(trial)

    def _nondeterminism(self, run: Run, plain: Run) -> Failure | None:
        is_repeat = run.trial == plain.trial
        found = (
            self._difference(plain, run)
            if is_repeat or plain.trial not in self._unrepeatable
            else None
        )
        if found is None:
            return None
        where, before, now = found
        if is_repeat:
            self._unrepeatable.add(plain.trial)
            text = (
                f"the program differs between two runs of one schedule: {where} was {before}, and "
                f"then {now}. Schedules cannot be compared until it repeats. Look for an unseeded "
                "generator, a clock, or state that outlives a run."
            )
        else:
            text = (
                f"the result depends on the schedule: {where} is {now} in this one, and {before} "
                "when devices run in rank order. Look for recv without a source, for polls and "
                "wait_any, or for Python objects or arrays that devices share."
            )
        return Failure("nondeterminism", MismatchError(text))

    def _device_count(self, run: Run) -> Failure | None:
        trial = run.trial
        if not self.same_across_devices or trial != trial.plain() or trial.count == 1:
            return None
        one = 1 if isinstance(trial.devices, int) else tuple((axis, 1) for axis, _ in trial.devices)
        single = self.plain_run(replace(trial, devices=one))
        if single.error is not None:
            error = MismatchError(f"on one device the program raises {brief(single.error)}")
            error.__cause__ = single.error
            return Failure("device_count", error)
        found = self._difference(single, run, close=True)
        if found is None:
            return None
        text = (
            f"the result depends on the number of devices: {found[0]} is {found[1]} on 1, and "
            f"{found[2]} on {trial.count}. Look for a mean of means, a missing all_reduce, or "
            "random numbers that differ by device."
        )
        return Failure("device_count", MismatchError(text))

    def _recovery(self, run: Run, plain: Run) -> Failure | None:
        if run.error is not None:
            if lets_out(run.error, InjectedFault):
                return None
            outcome = f"raised {brief(run.error)}"
        elif plain.trial not in self._unrepeatable and (found := self._difference(plain, run)):
            outcome = f"returned as if all were well, but {found[0]} is {found[2]}, not {found[1]}"
        else:
            return None
        failures = ", and then another ".join(
            f"in {call}" if rank == HOST else f"on rank {rank} in {call}"
            for (_, rank, _), call in run.seen.injected
        )
        error = MismatchError(
            f"after a failure {failures}, the program {outcome}. It must repeat the work, or let "
            "the failure out: as it is, or by `raise ... from` it."
        )
        error.__cause__ = run.error
        return Failure("recovery", error)

    def _difference(self, a: Run, b: Run, *, close: bool = False) -> comparing.Difference | None:
        if a.result is None or b.result is None:
            return None
        return comparing.difference(a.result, b.result, close=close)


def lets_out(error: BaseException, *injected: type[BaseException]) -> bool:
    """Whether `error` is an injected failure, or names one as its cause.

    Any other error from a handler is a bug in that handler. Only `sys.exit` cannot name a cause.
    """
    causes = chain(error, contexts=isinstance(error, SystemExit))
    return any(isinstance(each, injected) for each in causes)
