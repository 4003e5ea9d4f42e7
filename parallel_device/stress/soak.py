"""The soak: a program on real threads, again and again, with something disturbing each run."""

import contextlib
import gc
import itertools
import random
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from device_thread import DeviceThread
from device_thread.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    MismatchError,
)
from parallel_device import ParallelDevice, all_reduce
from parallel_device.runtime import frames, report, sites, tracebacks
from parallel_device.runtime.backend import Backend
from parallel_device.runtime.member import Call, Member
from parallel_device.runtime.pace import Pace
from parallel_device.runtime.step import Step
from parallel_device.runtime.threads import ThreadBackend
from parallel_device.stress import comparing
from parallel_device.stress.exploration import MAX_FAILURES, Settings
from parallel_device.stress.running import Program, result_of
from parallel_device.stress.trial import Layout, Trial

_CANCEL, _TIMEOUT, _RIVAL = "a cancellation", "a timeout", "a second host"
_DISTURBANCES = ("random delays", _CANCEL, _TIMEOUT, _RIVAL)
_DELAYS_A_RUN = 20  # on average, so that a long program is not slowed without bound
_MAX_DELAY = 0.001
_LEAKED_BYTES_A_RUN = 1024
_LEAKED_BYTES = 128 << 10  # in all: NumPy's cache of small buffers fills over many runs
_FIRST_CENSUS = len(_DISTURBANCES)  # by then, whatever is made on first use has been made


class Upset(NamedTuple):
    """One way in which the program fails on real threads."""

    kind: str
    error: BaseException
    devices: int
    circumstances: str


class Soak:
    """One soak. Any thread may read `upsets`, `warnings` and `runs` meanwhile.

    With `share=(i, n)` it makes the i-th of n parts of the runs.
    """

    def __init__(self, program: Program, settings: Settings, share: tuple[int, int] = (0, 1)):
        self.upsets: dict[object, Upset] = {}
        self.warnings: dict[str, None] = {}
        self.runs = 0
        self._program = program
        self._settings = settings
        self._numbers = range(share[0], settings.runs, share[1])
        self._random = random.Random(f"{settings.seed} {share[0]}")

    def run(self, advance: Callable[[int], None]) -> None:
        """Soak, and call `advance(1)` after each run. A hang ends it, and leaves threads behind."""
        layouts, end = self._settings.layouts, time.monotonic() + self._settings.duration
        with _tracing_memory():
            for done, layout in enumerate(layouts):
                now = time.monotonic()
                self._soak(layout, now + (end - now) / (len(layouts) - done), advance)
                if self._is_over():
                    return

    def _is_over(self) -> bool:
        return "hang" in self.upsets or len(self.upsets) >= MAX_FAILURES

    def _soak(self, layout: Layout, deadline: float, advance: Callable[[int], None]) -> None:
        count, began = Trial(layout, 0).count, time.monotonic()
        calm = _Disturbance("no disturbance", 0, 0)
        expected = self._try(layout, calm, None)
        if expected is None:
            self.runs += 1
            return
        leaks = _Leaks(patience=1 + time.monotonic() - began)
        points, made = next(calm.points), 0
        for made, kind in zip(range(1, len(self._numbers) + 1), itertools.cycle(_DISTURBANCES)):
            self._try(layout, _Disturbance(kind, points, self._random.getrandbits(64)), expected)
            self.runs += 1
            advance(1)
            if self._is_over():
                return
            if made >= _FIRST_CENSUS and made.bit_count() == 1:
                leaks.count(made)
            if time.monotonic() > deadline:
                self.warnings["the duration ran out before all runs were made"] = None
                break
        if made < 4 * _FIRST_CENSUS:
            self.warnings[f"leaks go unseen in fewer than {4 * _FIRST_CENSUS} runs a job"] = None
        for kind, text in leaks.found():
            upset = Upset(kind, ResourceWarning(text), count, f"{made} disturbed runs")
            self.upsets.setdefault(kind, upset)

    def _try(
        self, layout: Layout, disturbance: "_Disturbance", expected: comparing.Snapshot | None
    ) -> comparing.Snapshot | None:
        """Run once, note what is wrong, and return the result if there is one."""

        def note(kind: str, error: BaseException, *detail: object) -> None:
            upset = Upset(kind, error, Trial(layout, 0).count, disturbance.kind)
            self.upsets.setdefault((kind, *detail) if detail else kind, upset)

        host = DeviceThread("soak host")
        try:
            host.start_execute(self._call, layout, disturbance)
            outcome: comparing.Snapshot | BaseException = host.join(self._settings.max_seconds)
        except DeadlineExceededError:
            note("hang", _hang_error(self._settings.max_seconds))
            host.close(0)
            return None
        host.close()
        if isinstance(outcome, BaseException):
            if not disturbance.explains(outcome):
                note("error", outcome, type(outcome), sites.raised_at(outcome))
            return None
        if expected is not None and (found := comparing.difference(expected, outcome)):
            text = f"{found[0]} is {found[2]}, and was {found[1]} in the undisturbed run."
            if disturbance.injected:
                text += " The program must let the error out, or repeat the work."
            note("recovery" if disturbance.injected else "nondeterminism", MismatchError(text))
        return outcome

    def _call(
        self, layout: Layout, disturbance: "_Disturbance"
    ) -> comparing.Snapshot | BaseException:
        try:
            with _Device(layout, disturbance) as device, contextlib.ExitStack() as stack:
                if disturbance.kind == _RIVAL:
                    stack.enter_context(_second_host(device))
                return result_of(self._program, device)
        except BaseException as error:
            return error


class _Disturbance(Pace):
    """Delays devices at random, and may stop the step at one of a calm run's `points`."""

    def __init__(self, kind: str, points: int, seed: int) -> None:
        self.kind = kind
        self.points = itertools.count()  # devices share it and `_random`; each use is one step
        self.injected: type[Exception] | None = None  # set by the one device that draws the target
        self._random = random.Random(seed)
        self._chance = min(0.5, _DELAYS_A_RUN / points) if points else 0
        self._target = self._random.randrange(max(points, 1))

    def explains(self, error: BaseException) -> bool:
        """Whether `error` is the injected one, or came of it."""
        # Steps that wait behind one that timed out are cancelled.
        kinds = (self.injected, CancelledError) if self.injected else ()
        return any(isinstance(each, kinds) for each in tracebacks.chain(error))

    def on_checkpoint(self, call: Call, leaves: list[Any] | None) -> None:
        self._disturb(call.member.step)

    def on_return(self, member: Member) -> None:
        self._disturb(member.step)

    def _disturb(self, step: Step) -> None:
        if self._random.random() < self._chance:
            time.sleep(self._random.random() * _MAX_DELAY)
        if next(self.points) != self._target:
            return
        if self.kind == _CANCEL:
            self.injected = CancelledError
            step.cancellation.start_cancel()
        elif self.kind == _TIMEOUT:
            self.injected = DeadlineExceededError
            step.expire(f"{step.title} was given a timeout by the soak")


class _Backend(ThreadBackend):
    pace: Pace

    def launch(self, step: Step) -> None:
        step.pace = self.pace
        super().launch(step)


class _Device(ParallelDevice):
    def __init__(self, layout: Layout, pace: Pace) -> None:
        self._pace = pace
        super().__init__(layout if isinstance(layout, int) else dict(layout), seed=0)

    def _open_backend(
        self, blas_threads: int | None, initializer: Callable[[], object] | None
    ) -> Backend:
        backend = _Backend(self._topology, blas_threads, initializer)
        backend.pace = self._pace
        return backend


@contextlib.contextmanager
def _second_host(device: ParallelDevice) -> Iterator[None]:
    """Run steps from another thread. They take no step number, so `rng()` is as it was."""
    done = threading.Event()

    def compete() -> None:
        # The program may close the device, or fail a step that ours waits behind.
        with contextlib.suppress(FailedPreconditionError, CancelledError):
            while not done.wait(_MAX_DELAY):
                sums = device.collect(all_reduce, 1, step_id=0)
                if sums != [len(device)] * len(device):
                    raise MismatchError(f"a second host's all_reduce(1) gave {sums}")

    with contextlib.closing(DeviceThread("second host")) as thread:
        thread.start_execute(compete)
        try:
            yield
        finally:
            done.set()
            thread.join()


class _Census(NamedTuple):
    runs: int
    threads: set[threading.Thread]
    memory: dict[str, int]  # bytes, by the line that allocated them
    total: int


class _Leaks:
    """A leak is growth from each of the last three counts to the next. A full cache has none."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._known = set(threading.enumerate())
        self._counts: list[_Census] = []

    def count(self, runs: int) -> None:
        deadline = time.monotonic() + self._patience
        for thread in set(threading.enumerate()) - self._known:
            with contextlib.suppress(RuntimeError, AssertionError):  # Python did not start it
                thread.join(max(deadline - time.monotonic(), 0))
        self._known = set(threading.enumerate())
        gc.collect()
        lines = tracemalloc.take_snapshot().statistics("lineno")
        own = (__file__, tracemalloc.__file__)  # where all that a census keeps is allocated
        memory = {str(s.traceback): s.size for s in lines if s.traceback[0].filename not in own}
        self._counts = [
            *self._counts[-2:],
            _Census(runs, self._known, memory, sum(memory.values())),
        ]

    def found(self) -> Iterator[tuple[str, str]]:
        if len(self._counts) < 3:
            return
        first, _, last = self._counts
        pairs, runs = list(itertools.pairwise(self._counts)), last.runs - first.runs
        if all(len(b.threads) > len(a.threads) for a, b in pairs):
            names = sorted(thread.name for thread in last.threads - first.threads)
            text = f"{runs} runs left {len(names)} threads running, such as {', '.join(names[:3])}."
            yield "thread_leak", f"{text} End them in `finally` or `with`."
        if last.total - first.total > _LEAKED_BYTES and all(
            b.total - a.total > _LEAKED_BYTES_A_RUN * (b.runs - a.runs) for a, b in pairs
        ):
            each = (last.total - first.total) // runs
            line = max(last.memory, key=lambda at: last.memory[at] - first.memory.get(at, 0))
            yield "memory_leak", f"memory grows by {each:,} bytes a run, most of all from {line}"


@contextlib.contextmanager
def _tracing_memory() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
        yield


def _hang_error(seconds: float) -> DeadlineExceededError:
    error = DeadlineExceededError(f"the run took more than max_seconds={seconds:g} real seconds")
    running = frames.innermost()
    stacks = {sites.stack(running.get(t.ident or 0)): t.name for t in threading.enumerate()}
    for stack, name in stacks.items():
        if stack:
            report.add_note(error, f"Stack of {name}:\n{sites.show_stack(stack)}")
    return error
