"""A step as the host sees it: from its tasks to its result or its error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from parallel_device.runtime.failures import outcomes
from parallel_device.runtime.member import Task
from parallel_device.runtime.step import Step


@dataclass(slots=True, eq=False)
class Request:
    """One step with its place in the sequence. It belongs to the thread that performs it."""

    step: Step
    call: str  # the host's call, for messages
    tasks: Callable[[], Sequence[Task]]  # called when its turn has come
    wrap: Callable[[list[Any]], Any]  # from the devices' results to the caller's
    numbered: bool = False  # whether it takes the next step id
    wake: Callable[[], object] | None = None  # says that its turn has come; may be repeated

    def perform(self) -> tuple[Any, BaseException | None]:
        """Run the step and settle it. Return its result and `None`, or `None` and its error."""
        step, succeeded = self.step, False
        try:
            if not step.stopped:
                step.assign(self.tasks())
                _drive(step)
            if step.stopped:
                return None, outcomes.failure(step)
            try:
                result = self.wrap([member.result for member in step.members])
            except Exception as error:
                outcomes.attach(error, step)
                raise
            step.backend.commit(step)
            succeeded = True
            return result, None
        finally:
            if not succeeded:  # it may have failed only after its last device had returned
                step.cancellation.start_cancel()
            step.dispose()


def _drive(step: Step) -> None:
    backend = step.backend
    try:
        backend.launch(step)
        backend.wait(step)
    except BaseException as interrupt:  # Ctrl-C, or whatever a signal handler raised
        try:
            step.interrupt(interrupt)
            backend.wait(step)
        except BaseException as again:
            step.interrupt(again, patience=0)
            backend.wait(step)


def deliver(outcome: list[Any]) -> Any:
    """Return or raise `[result, error]`.

    The list is emptied, because the traceback holds the frames that hold it.
    """
    __tracebackhide__ = True
    try:
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]
    finally:
        outcome.clear()
