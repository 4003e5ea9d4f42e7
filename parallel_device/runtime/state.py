"""Values that outlast a step, and the commit that makes a step's assignments last."""

import operator
from collections import deque
from collections.abc import Sequence
from itertools import starmap
from typing import TypeAlias

from parallel_device.rules.leaves import Leaf
from parallel_device.rules.trees import Restorers, Structure
from parallel_device.runtime.step import Member

Value: TypeAlias = tuple[list[Leaf], Structure]
"""A tree of read-only arrays that the library owns. It is never changed, only replaced."""


class Cell:
    """One value for each rank. Only `commit` writes it, and never while a step is running."""

    __slots__ = ("differs_elsewhere", "restorers", "values")

    def __init__(self) -> None:
        self.values: dict[int, Value] = {}
        self.restorers: Restorers = {}  # devices set equal ones, in the step that gives it values
        self.differs_elsewhere = False  # told to a process that holds only its own rank's value

    def read(self, member: Member) -> Value:
        """The value as this member sees it, its own assignments included."""
        return member.feature(Assignments).get(self) or self.values[member.rank]

    def write(self, member: Member, value: Value) -> None:
        """Assign, for as long as the member's step lasts."""
        member.feature(Assignments)[self] = value


class Assignments(dict[Cell, Value]):
    """What one device has assigned in a step, which lasts only if the step succeeds."""


def commit(members: Sequence[Member]) -> None:
    """Make the members' assignments last. It swaps references, and copies no data."""
    swaps = [
        (cell.values, member.rank, value)
        for member in members
        if Assignments in member.features
        for cell, value in member.features[Assignments].items()
    ]
    # One call into C, which Ctrl-C cannot cut in half.
    deque(starmap(operator.setitem, swaps), maxlen=0)
