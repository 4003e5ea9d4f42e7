"""Choosing a failed step's error, and telling on it what every device was doing."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

from device_thread import checks
from device_thread.errors import (
    DeadlockError,
    InvalidArgumentError,
    MismatchError,
    ParallelDeviceError,
    Precedence,
    brief,
    cancelled_error,
    printable,
)
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import MemberRecord, StepRecord

State = Literal["ok", "failed", "cancelled", "running"]

_KEY = "_parallel_device_report"  # in the error's `__dict__`, which even frozen classes have


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How one device ended a failed step.

    `state` is "ok", "failed", "cancelled", or "running" for a device that was abandoned. `error`
    is what it raised, if anything, and `recent_calls` describes its last calls, oldest first.
    """

    name: str
    state: State
    error: BaseException | None
    recent_calls: tuple[str, ...]


class _Report(NamedTuple):
    outcomes: list[Outcome]
    # The ranks that raised this very error. Their outcomes leave it out, or it would hold itself.
    raisers: list[int]
    notes: dict[str, int]  # ours, each with how deeply its step was nested


def outcomes(error: BaseException) -> list[Outcome]:
    """How each device ended the step that raised `error`, by rank.

    An exception that came from no step, or from one that never began, gives an empty list.

    >>> import parallel_device as pdev
    >>> with pdev.ParallelDevice(2) as device:
    ...     try:
    ...         device.execute(lambda: pdev.all_reduce(1 // pdev.rank()))
    ...     except ZeroDivisionError as error:
    ...         print([(each.name, each.state) for each in pdev.outcomes(error)])
    [('CPU:0', 'failed'), ('CPU:1', 'cancelled')]
    """
    if not isinstance(error, BaseException):
        raise InvalidArgumentError(f"error must be an exception, not {checks.shown(error)}")
    report: _Report = vars(error).get(_KEY, _Report([], [], {}))
    found = list(report.outcomes)
    for rank in report.raisers:
        found[rank] = dataclasses.replace(found[rank], error=error)
    return found


def failure(step: StepRecord) -> BaseException:
    """The error that best explains a stopped step, with its report attached."""
    candidates = [(m.precedence, m.error) for m in step.members if m.error is not None]
    candidates += step.errors
    candidates.append((Precedence.CANCELLED, cancelled_error(step.title, step.reason)))
    error = min(candidates, key=lambda candidate: candidate[0])[1]  # the first wins a tie
    attach(error, step)
    return error


def attach(error: BaseException, step: StepRecord) -> None:
    """Put each device's outcome on `error`, for `outcomes` and as notes."""
    if not step.members:
        return
    raisers = [member.rank for member in step.members if member.error is error]
    found = [_outcome(member, step, error) for member in step.members]
    notes = [*_hints(error, step, raisers), _summary(error, step), *_stacks(step)]

    # An exception object may be raised again in a later step. Only an inner step's notes stay.
    depth = step.depth
    earlier: dict[str, int] = vars(error).get(_KEY, _Report([], [], {})).notes
    inner = {note: level for note, level in earlier.items() if level > depth}
    kept = [n for n in getattr(error, "__notes__", ()) if n in inner or n not in earlier]
    report = _Report(found, raisers, inner | dict.fromkeys(notes, depth))
    vars(error).update({"__notes__": kept + notes, _KEY: report})


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`, fit for a terminal, and even if its class is frozen."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), printable(note)]


def _state(member: MemberRecord) -> State:
    if member.abandoned:
        return "running"
    if member.error is not None:
        return "failed"
    return "ok" if member.cancelled_in is None else "cancelled"


def _outcome(member: MemberRecord, step: StepRecord, chosen: BaseException) -> Outcome:
    # An abandoned thread may still be appending, so the calls are copied atomically.
    calls = tuple(f"{call} at {call.place}" for call in member.recent.copy())
    error = None if member.error is chosen else member.error
    return Outcome(step.topology.names[member.rank], _state(member), error, calls)


def _summary(error: BaseException, step: StepRecord) -> str:
    alike = [member.rank for member in step.members if _is_like(member.error, error)]
    started = f", started at {stacks.show(step.origin)}" if step.origin else ""
    where = f"Raised on {step.topology.listing(alike)} in" if alike else "Raised in"
    headline = f"{where} {step.title}{started}"
    if len(alike) == len(step.members) and isinstance(error, MismatchError | DeadlockError):
        return headline  # the message has a table of its own, with all of them
    table = step.topology.table(
        (member.rank, _doing(member, step, error)) for member in step.members
    )
    return f"{headline}\n{table}"


def _is_like(error: BaseException | None, chosen: BaseException) -> bool:
    """Whether a device raised the chosen error, or its own copy of one that a group shares."""
    if error is None or error is chosen:
        return error is chosen
    shared = type(error) is type(chosen) and isinstance(error, ParallelDeviceError)
    return shared and error.args == chosen.args


def _doing(member: MemberRecord, step: StepRecord, chosen: BaseException) -> tuple[str, str]:
    """What became of a member, and where."""
    error, call = member.error, member.cancelled_in
    if member.abandoned:
        return "still running, abandoned", stacks.show(member.stack[-1] if member.stack else None)
    if error is not None:
        what = type(error).__name__ if type(error) is type(chosen) else brief(error)
        after = "" if call is None else f" after it was cancelled in {call.title}"
        site = stacks.raised_at(error) or step.origin
        return f"failed with {what}{after}", stacks.show(site)
    if call is not None:
        return f"cancelled in {call.title}", call.place
    return "returned", ""


def _stacks(step: StepRecord) -> list[str]:
    found = ((member.rank, member.stack or ()) for member in step.members)
    notes = stacks.notes(found, step.topology.listing)
    abandoned = [member.rank for member in step.members if member.abandoned]
    if abandoned:
        notes.append(
            f"A thread cannot be killed, so that of {step.topology.listing(abandoned)} was left "
            "behind, and may still write to memory. Call pdev.check_cancelled() in long loops."
            + step.stuck_advice
        )
    return notes


def _hints(error: BaseException, step: StepRecord, raisers: list[int]) -> list[str]:
    hints = []
    text = error.args[0] if raisers and isinstance(error, ValueError) and error.args else None
    if type(error) is ValueError and type(text) is str and "read-only" in text:
        hints.append(
            "Arguments, components and results of collectives are read-only, because devices "
            "share them. Write `x = x + y` for `x += y`, or change a copy: `x = x.copy()`."
        )
    if any(step.members[rank].caught for rank in raisers):
        hints.append(
            "Device code caught this error, but an error in a collective or message call always "
            "fails the step, because the other devices cannot go on without that call."
        )
    return hints
