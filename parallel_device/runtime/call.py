"""A library call in device code: who makes it, and what becomes of its error."""

from types import TracebackType
from typing import Any, Self, TypeVar

from device_thread.errors import Cancelled, FailedPreconditionError
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Member, this_thread

T = TypeVar("T")


def current_member(call: str) -> Member:
    """The device on which the library function `call` was called."""
    member = this_thread.member
    if member is None or member.abandoned:
        raise _no_device(call)
    return member


def _no_device(call: str) -> BaseException:
    if this_thread.member is not None:
        return Cancelled()  # its thread was abandoned, and its step is over
    return FailedPreconditionError(
        f"{call} works only in device code, on the device's own thread. "
        "Call it inside a function that you pass to device.execute."
    )


def identified_member(call: str) -> Member:
    """As `current_member`, for calls whose result depends on which device makes them."""
    member = current_member(call)
    if member.restriction is not None and member.restriction.any_device:
        raise member.restriction.refusal(call)
    return member


class Call(CallRecord):
    """A call that is being made, as a context manager. An error in its block fails the step."""

    def __init__(self, name: str) -> None:
        member = this_thread.member
        if member is None or member.abandoned:
            raise _no_device(name)
        self.member, self.rank, self.name = member, member.rank, name
        if member.alias is None:
            # `execute(pdev.all_reduce, t)` has no line on the device, so the host's stands in.
            self.site = stacks.caller(2) or member.step.origin
        else:
            self.alias, self.site = member.alias, member.alias.site

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        """Tell the observers that the call is over, and fail the step if it raises `error`."""
        member = self.member
        for observer in member.step.observers:
            observer.on_call_end(self, error)
        if error is not None:
            if isinstance(error, Cancelled) and member.cancelled_in is None:
                member.cancelled_in = self
            member.fail(error)

    def record(self) -> None:
        """Show this call in `outcomes` and in traces."""
        self.member.recent.append(self)
        for observer in self.member.step.observers:
            observer.on_call(self)

    def checkpoint(self, leaves: list[Any] | None = None) -> None:
        """The cancellation point. It comes after the checks, so that bad arguments are reported."""
        step = self.member.step
        for observer in step.observers:
            observer.on_checkpoint(self, leaves)
        if step.stopped or (step.cancellation and step.must_unwind):
            raise Cancelled

    def wait(self, operation: Operation[T]) -> T:
        """Wait for one of this device's operations, and return its result or raise its error."""
        __tracebackhide__ = True
        if not operation.done:
            self.member.step.wait(self, (operation,))
        return operation.outcome()
