"""What the host knows of one step while the workers run it."""

import threading
from collections.abc import Mapping

from parallel_device.host.tensors.variable import are_alike
from parallel_device.mpi.host import deadlocks
from parallel_device.mpi.host.job import Conversation, Job
from parallel_device.mpi.wire.packing import unpack
from parallel_device.mpi.wire.reports import Report, Verdict
from parallel_device.mpi.wire.requests import History
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.state import Value
from parallel_device.runtime.step import Step


class RemoteStep:
    """The proxies share it. An entry by rank is written by that rank's proxy alone."""

    def __init__(self, step: Step, job: Job, histories: list[History]) -> None:
        self._step = step
        self.job = job
        self.histories = histories
        self.stacks: dict[int, stacks.Stack | None] = {}  # at the stop; `None` if it was blocked
        self._workers: dict[int, Conversation] = {}
        self._differs: dict[int, bool] = {}  # proxies that race only repeat a comparison
        self._lock = threading.Lock()  # guards the fields below
        self._waiting: dict[int, Report] = {}
        self._returned: dict[int, Report] = {}
        self._has_news = self._is_examining = False
        self._verdicts: Mapping[int, Verdict] = {}
        self._agreed: dict[int, int] = {}
        self._warnings: set[str] = set()

    def note_waiting(self, worker: Conversation, report: Report) -> None:
        """Take in the report of a rank that gets nowhere, and stop the step if it never will."""
        self._workers[worker.rank] = worker
        with self._lock:
            self._waiting[worker.rank] = report
        self._examine_in_turn()

    def note_return(self, rank: int, report: Report) -> None:
        """As `note_waiting`, for a rank that has returned."""
        with self._lock:
            self._waiting.pop(rank, None)
            self._returned[rank] = report
            if not self._waiting and len(self._returned) < len(self.histories):
                return
        self._examine_in_turn()

    def note_agreed(self, agreed: Mapping[int, int]) -> None:
        """Take in which collectives a rank that has failed got through, so that all members do."""
        with self._lock:
            for group, count in agreed.items():
                self._agreed[group] = max(count, self._agreed.get(group, 0))

    def stop(self, worker: Conversation) -> None:
        """Tell a worker that the step has stopped."""
        with self._lock:
            reasons = self._verdicts.get(worker.rank), self._agreed.copy()
        worker.post("stop", *reasons)

    def is_new_warning(self, text: str) -> bool:
        """True once for each text, however many workers and chunks come up with it."""
        with self._lock:
            is_new = text not in self._warnings
            self._warnings.add(text)
            return is_new

    def differs(self, key: int) -> bool:
        """Whether a variable differed between the workers when the step began."""
        if key not in self._differs:
            values = (self._read(rank, key) for rank in range(len(self.histories)))
            self._differs[key] = not are_alike(values)
        return self._differs[key]

    def _read(self, rank: int, key: int) -> Value:
        with self.job.conversation(rank) as worker:
            worker.say("read", key, self.histories[rank])
            value: Value = unpack(worker.hear()[1])
        return value

    def _examine_in_turn(self) -> None:
        """One proxy examines at a time, and takes on what the others have heard meanwhile."""
        with self._lock:
            self._has_news = True
            if self._is_examining:
                return
            self._is_examining = True
        while True:
            with self._lock:
                self._is_examining, self._has_news = self._has_news, False
                if not self._is_examining:
                    return
                waiting, returned = self._waiting.copy(), self._returned.copy()
            if not self._step.stopped:
                self._examine(waiting, returned)

    def _examine(self, waiting: dict[int, Report], returned: dict[int, Report]) -> None:
        step = self._step
        if unread := deadlocks.unread_error(step.topology, waiting, returned):
            step.stop(unread)
        elif waiting and (
            returned
            or len(waiting) == step.topology.size
            or any(map(Report.waits_for_itself, waiting.values()))
        ):
            reenacted = deadlocks.Reenactment(step, waiting, returned)
            if verdicts := reenacted.verdicts():
                with self._lock:
                    self._verdicts = verdicts
                step.stop(next(iter(verdicts.values()))())  # in case no device gets to raise it
            else:
                for rank in waiting:
                    if limits := reenacted.limits(rank):
                        self._workers[rank].post("doom", limits)
            reenacted.close()
