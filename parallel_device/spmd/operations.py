"""Calls that start now and end later. A blocking call is the same post, followed by a wait."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, TypeVar, get_args

from device_thread import checks
from device_thread.errors import (
    Cancelled,
    CancelledError,
    FailedPreconditionError,
    InvalidArgumentError,
    ParallelDeviceError,
)
from parallel_device.runtime.call import Call, current_member
from parallel_device.runtime.failures import outcomes, stacks
from parallel_device.runtime.operation import Operation as Posted
from parallel_device.runtime.step import Member, this_thread
from parallel_device.spmd.group_call import GroupCall

__tracebackhide__ = True  # pytest shows the user's call instead

P = ParamSpec("P")
T = TypeVar("T")

MAX_OPEN = 100_000
"""How many operations one device may have started and not yet waited for."""
_ALWAYS_CHECKED = 32  # of `wait_any`'s list; past those it stops at the first that is done

_posts: dict[object, tuple[str, Callable[..., Posted[Any]]]] = {}  # filled during imports


def startable(
    post: Callable[Concatenate[GroupCall, P], Posted[T]], name: str | None = None
) -> Callable[P, T]:
    """Make the blocking form of a function that posts a call, and let `start` find the post."""
    name = name or post.__name__

    @functools.wraps(post)
    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        call = GroupCall(name)  # as in a `with` block, but free unless it fails or is observed
        step = call.member.step
        try:
            operation = post(call, *args, **kwargs)
            if not operation.done:  # `call.wait`, without the cost of calling it
                step.wait(call, (operation,))
            result = operation.outcome()
        except BaseException as error:
            call.end(error)
            raise
        if step.observers:
            call.end(None)
        return result

    # `help` shows what users pass and get.
    signature = inspect.signature(post)
    vars(blocking)["__signature__"] = signature.replace(
        parameters=list(signature.parameters.values())[1:],
        return_annotation=get_args(signature.return_annotation)[0],
    )
    _posts[blocking] = name, post
    return blocking


class Operation(Generic[T]):
    """A call that `start` has begun. It belongs to its device and its step.

    It must be waited for, or cancelled, before the step's function returns.
    """

    __slots__ = ("__weakref__", "_is_cancelled", "_member", "_posted")
    _is_cancelled: bool
    _member: Member
    _posted: Posted[T]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("Make an Operation with pdev.start, as in pdev.start(pdev.all_reduce, x).")

    def wait(self) -> T:
        """Wait until it is done, and return the call's result or raise its error, each time."""
        posted = self._posted
        with self._call("wait", f"wait for {posted.call.name}") as call:
            call.record()
            try:
                self._checkpoint(call)
            except Cancelled:  # the loan of its buffers ends only once no sibling works on them
                call.member.step.stop()
                call.member.step.wait(call, (posted,))
                raise
            self._retire()
            try:
                if not self._is_cancelled:
                    return call.wait(posted)
            except ParallelDeviceError as error:
                lines = stacks.show(posted.call.site), stacks.show(call.site)
                outcomes.add_note(error, "Started at {}, and awaited at {}".format(*lines))
                raise
        return posted.outcome()  # outside the call, since no sibling counts on a cancelled one

    def done(self) -> bool:
        """Whether `wait` would end at once. If not, other devices get to run."""
        with self._call("done") as call:
            step, posted = call.member.step, self._posted
            if posted.done:
                self._checkpoint(call)
            else:  # even if it has an error, which a simulation delivers only in another turn
                call.checkpoint()
            if step.referee.is_done(call, posted) if step.referee else step.would_end(posted):
                return True
            step.clock.give_way(call.rank, posted.call)
            return False

    def cancel(self) -> bool:
        """Withdraw a receive that has not matched, and return whether it is withdrawn.

        If so, it needs no `wait`, which would raise `CancelledError`. If not, it still does.
        """
        posted = self._posted
        with self._call("cancel") as call:
            self._checkpoint(call)
            if not posted.done and posted.cancel():
                text = f"{posted.call} has no result, because it was cancelled at {call.place}"
                posted.error = functools.partial(CancelledError, text)
                self._is_cancelled = True
                self._retire()
                self._member.step.complete([posted])
            return self._is_cancelled

    def __repr__(self) -> str:
        call = self._posted.call
        state = "cancelled" if self._is_cancelled else "done" if self._posted.done else "pending"
        device = self._member.step.topology.labels[call.rank]
        return f"<Operation {call} on {device}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Operation cannot be pickled or copied. Use the result of its wait().")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("An Operation is not an array. Use the result of its wait().")

    def _call(self, use: str, name: str | None = None) -> Call:
        """The call of one of its methods, which only its own device may make."""
        if this_thread.member is not self._member:
            if this_thread.member is None:
                raise self._misplaced(use)
            with Call(use):
                raise self._misplaced(use)
        call = Call(name or use)
        call.awaits = self._posted.call
        return call

    def _checkpoint(self, call: Call) -> None:
        if self._posted.error is None or self._is_cancelled:  # its own error says more than a stop
            call.checkpoint()

    def _retire(self) -> None:
        if self._member.started:
            self._member.started.pop(self._posted, None)

    def _misplaced(self, use: str) -> FailedPreconditionError:
        here, call = this_thread.member, self._posted.call
        where = "outside device code" if here is None else f"on {_device_and_step(here)}"
        return FailedPreconditionError(
            f"{use} was called {where}, but the operation belongs to "
            f"{_device_and_step(self._member)}, which started {call} at {call.place}. "
            "Wait for it on that device before its function returns, and pass on the result."
        )


def start(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Operation[T]:
    """Start a collective, `send` or `recv`, and return its `Operation` at once.

    The arguments are checked now. `x` and `out` are lent until `wait` returns: until then, do not
    change `x`, and do not touch `out`. A group's collectives match in the order of their starts.

    >>> import parallel_device as pdev
    >>> def step():
    ...     summing = pdev.start(pdev.all_reduce, pdev.rank())
    ...     meanwhile = 10 * pdev.rank()
    ...     return meanwhile + summing.wait()
    >>> with pdev.ParallelDevice(3) as device:
    ...     device.collect(step)
    [3, 13, 23]
    """
    if isinstance(call, functools.partial):
        return start(call.func, *call.args, *args, **(call.keywords | kwargs))
    if type(call) is not FunctionType or call not in _posts:
        with Call("start"):
            raise InvalidArgumentError(
                f"start takes a collective, send or recv, not {_shown(call)}. Pass the function "
                "and then its arguments, as in pdev.start(pdev.all_reduce, x)."
            )
    name, post = _posts[call]
    current_member("start")
    with GroupCall(name) as posting:
        posting.started, member = True, posting.member
        started = member.started = member.started or {}
        if len(started) >= MAX_OPEN:
            raise FailedPreconditionError(
                f"{_device_and_step(member)} has {MAX_OPEN:,} open operations, which is the limit. "
                "Wait for some before you start more."
            )
        posted = post(posting, *args, **kwargs)
        started[posted] = None
    operation: Operation[T] = object.__new__(Operation)
    operation._member, operation._posted, operation._is_cancelled = member, posted, False
    return operation


def wait_any(operations: Sequence[Operation[Any]]) -> int:
    """Wait until one of `operations` is done, and return its index. Its `wait` gives the result.

    One that has been waited for still counts as done, so take it out of the list.

    >>> import parallel_device as pdev
    >>> def add_up():
    ...     if pdev.rank():
    ...         return pdev.send(pdev.rank(), 0)
    ...     receives = [pdev.start(pdev.recv, source) for source in (1, 2)]
    ...     return sum(receives.pop(pdev.wait_any(receives)).wait() for _ in range(2))
    >>> with pdev.ParallelDevice(3) as device:
    ...     device.collect(add_up)[0]
    3
    """
    with Call("wait_any") as call:
        call.record()
        if not isinstance(operations, Sequence):
            raise InvalidArgumentError(
                f"operations must be a list, because the result is an index, and not a "
                f"{type(operations).__name__}. Pass list(operations), or [operation] for one."
            )
        if not operations:
            raise InvalidArgumentError(
                "operations is empty, and wait_any needs at least one Operation. "
                "Loop with `while operations:`."
            )
        indices: dict[Posted[Any], int] = {}
        ready, step = None, call.member.step
        for index, operation in enumerate(operations):
            if type(operation) is not Operation:
                raise InvalidArgumentError(
                    f"operations[{index}] is {_shown(operation)}, not an Operation. "
                    "Pass what pdev.start returned."
                )
            if operation._member is not call.member:
                raise operation._misplaced("wait_any")
            indices.setdefault(operation._posted, index)
            if ready is None and step.would_end(operation._posted):
                ready = operation._posted
            if ready is not None and index >= _ALWAYS_CHECKED and not step.referee:
                break
        call.checkpoint()
        found = ready or step.wait(call, indices)
        assert found is not None
        return indices[step.referee.first_done(call, list(indices)) if step.referee else found]


def _device_and_step(member: Member) -> str:
    return f"{member.step.topology.labels[member.rank]} in {member.step.title}"


def _shown(value: object) -> str:
    return value.__name__ if isinstance(value, FunctionType) else checks.shown(value)
