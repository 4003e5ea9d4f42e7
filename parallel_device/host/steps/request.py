"""A step as the host sees it: from its tasks to its result or its error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from parallel_device.runtime.backend import Backend
from parallel_device.runtime.failures import outcomes
from parallel_device.runtime.step import Step, Task


@dataclass(slots=True, eq=False)
class Request:
    """One step with its place in the sequence. It belongs to the thread that performs it."""

    step: Step
    backend: Backend
    call: str  # the host's call, for messages
    owner: object  # the device, which must not end its threads while a step is pending
    tasks: Callable[[], Sequence[Task]]  # called once it is first in the sequence
    wrap: Callable[[list[Any]], Any]  # from the devices' results to the caller's
    numbered: bool = False  # whether it takes the next step id
    wake: Callable[[], object] | None = None  # says that it is first; may be repeated
    stopped: bool = False  # `perform` raised the error that stopped the step, and none of its own

    def perform(self) -> Any:
        """Run the step and settle it. Return its result, or raise its error."""
        __tracebackhide__ = True
        step, succeeded = self.step, False
        try:
            if not step.stopped:
                step.assign(self.tasks())
                _drive(step, self.backend)
            if step.stopped:
                self.stopped = True
                # No variable may hold the error, since its traceback holds this frame.
                raise outcomes.failure(step)
            try:
                result = self.wrap([member.result for member in step.members])
            except Exception as error:
                outcomes.attach(error, step)
                raise
            self.backend.commit(step)
            succeeded = True
            return result
        finally:
            if not succeeded:  # it may have failed only after its last device had returned
                step.discard()
            step.dispose()


def _drive(step: Step, backend: Backend) -> None:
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
