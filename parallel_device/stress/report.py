"""What an exploration found, for people and for programs."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, TypeAlias

from device_thread.errors import printable
from parallel_device.runtime.failures import outcomes as notes
from parallel_device.runtime.failures import stacks
from parallel_device.stress.trial import Kind

CommandKind: TypeAlias = Literal["crash", "thread_leak", "memory_leak"]
"""The kinds of failure that only the command finds. No token holds one."""


@dataclass(frozen=True, repr=False)
class Failure:
    """One way in which the program fails. `str` of it shows the error and how to repeat it.

    Attributes:
        kind: "error", "deadlock", "mismatch", "buffering", "nondeterminism", "device_count",
            "recovery", "hang" or "shared_write".
        error: what the program raised, or an error that says what is wrong with its result.
        token: what `replay` takes.
        devices: how many devices it takes, after shrinking.
        steps: what must happen for it to fail: the switches, late messages and faults that
            matter, with their lines.
        run: the number of the run that first found it, from 1, for its count of devices.
        confirmed: whether it came again when it was replayed.
        command: what to paste to replay it.
    """

    # A failure on real threads, or of a whole process, cannot be replayed. It has no token, and its
    # `command` repeats the search. On real threads its one item of `steps` is the disturbance.
    kind: Kind | CommandKind
    error: BaseException
    token: str = ""
    devices: int = 0  # 0 if it is not known
    steps: tuple[str, ...] = ()
    run: int = 0
    confirmed: bool = False
    command: str = ""

    def __repr__(self) -> str:
        return f"<Failure {self.kind} on {counted(self.devices, 'device')}, {self.token}>"

    def __str__(self) -> str:
        headline = f"{self.kind} on {counted(self.devices, 'device')}"
        return f"{headline}\n{stacks.error_text(self.error)}\n{printable(self.recipe)}"

    @property
    def recipe(self) -> str:
        """How it comes about, and how to see it again."""
        if not self.token and self.steps:
            return (
                f"Seen on real threads with {self.steps[0]}. Their timing cannot be replayed.\n"
                f"Soak it again with: {self.command}"
            )
        if not self.token:
            return f"There is no token. Search again with: {self.command}"
        lines = []
        if self.steps:
            lines = ["To get there, devices run in rank order, each until it waits, except that:"]
            lines += ("  " + step.replace("\n", "\n  ") for step in self.steps)
        elif self.confirmed:
            lines = ["It fails even when devices simply run in rank order."]
        if not self.confirmed:
            lines.append(
                "It did not come again on the same schedule, so the program also depends on "
                "something else: an unseeded generator, a clock, or state that outlives a run."
            )
        return "\n".join([*lines, f"Replay it with: {self.command}"])


@dataclass(frozen=True, repr=False)
class Report:
    """What `explore` returns.

    Attributes:
        failures: the distinct failures.
        warnings: things that look risky, such as collectives that pair up from different lines.
        runs: how many runs were made, not counting those that confirm and shrink.
        seconds: how long it all took.
        complete: whether an exhaustive search has left no outcome untried. If not, a warning
            says why.
        assumptions: all that a complete search takes for granted.
    """

    failures: list[Failure] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    runs: int = 0
    seconds: float = 0.0
    complete: bool = False
    assumptions: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether all runs passed. Unless it is `complete`, other schedules may still fail."""
        return not self.failures

    def check(self) -> None:
        """Raise the first failure's error, with its replay command in a note."""
        __tracebackhide__ = True
        for failure in self.failures[:1]:
            note = printable(f"Found by a stress run, as {failure.kind}. {failure.recipe}")
            if note not in getattr(failure.error, "__notes__", ()):
                notes.add_note(failure.error, note)
            raise failure.error

    def __repr__(self) -> str:
        count = counted(len(self.failures), "distinct failure") if self.failures else "No failure"
        summary = f"{count} in {counted(self.runs, 'run')} ({self.seconds:.1f} s)"
        return "\n\n".join(
            [*(f"FAILED: {failure}" for failure in self.failures), *remarks(self), summary]
        )


def remarks(report: Report) -> list[str]:
    """The paragraphs between a report's failures and its last line."""
    paragraphs = [f"Warning: {warning}" for warning in report.warnings]
    if report.complete and not report.ok:
        paragraphs.append("The search is complete: it tried every outcome of matching.")
    elif report.complete:
        head = "The search is complete: it tried every outcome of matching. That is a proof only"
        paragraphs.append("\n  ".join([head, *report.assumptions]))
    return paragraphs


def signature(failure: Failure) -> str:
    """Equal for failures that look like one bug: errors by type and line, and others by kind."""
    if failure.kind != "error":
        return failure.kind  # which device reports it, and from where, varies with the schedule
    site = stacks.raised_at(failure.error)
    return f"{type(failure.error).__qualname__} {site and (site[0].co_filename, site[1])}"


def counted(count: int, noun: str) -> str:
    """`1 device`, or `3 devices`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
