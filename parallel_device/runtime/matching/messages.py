"""A message, and the tags by which a receive picks one."""

import enum
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

from parallel_device.runtime.failures.records import CallRecord

Tag: TypeAlias = int | str


class AnyTag(enum.Enum):
    """The type of `ANY_TAG`."""

    ANY_TAG = enum.auto()

    __hash__ = object.__hash__  # an enum's own is a Python call, and mailboxes hash it often

    def __repr__(self) -> str:
        return self.name


ANY_TAG: Final = AnyTag.ANY_TAG
"""As the `tag` of `recv` or `probe`, it matches every tag."""


@dataclass(slots=True, eq=False)
class Message:
    """A value that the library owns, on its way between two ranks."""

    call: CallRecord
    context: int  # of the group in which it was sent
    source: int
    to: int
    tag: Tag
    value: Any
    nbytes: int
    is_synchronous: bool = False  # its send waits for its receive, however much room there is
    number: int = 0  # its place among all messages of the step
    is_on_its_way: bool = False  # set by a transport that takes time, until it says `arrive`
    # Its place for receives from any source: as of its arrival, or of a probe that saw it sooner.
    place: int | None = None
