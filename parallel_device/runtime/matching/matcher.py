"""Where calls are posted. A matcher pairs them up, and completes their operations."""

from abc import ABC, abstractmethod
from typing import Any

from device_thread.errors import MismatchError
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.matching.mailboxes import Mailboxes
from parallel_device.runtime.matching.meetings import Meetings
from parallel_device.runtime.matching.messages import AnyTag, Message, Tag
from parallel_device.runtime.matching.transport import Transport
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.waits import Waits

__tracebackhide__ = True  # pytest shows the user's call instead


class Matcher(ABC):
    """The calls of one step. Each is posted on the thread of the device that makes it."""

    @abstractmethod
    def meet(self, call: CallRecord, group: Group, offer: Offer) -> Operation[Any]:
        """Post one member's side of a collective."""

    @abstractmethod
    def send(self, message: Message) -> Operation[None]:
        """Post a message."""

    @abstractmethod
    def receive(
        self, call: CallRecord, group: Group, source: int | None, tag: Tag | AnyTag, takes: bool
    ) -> Operation[Message]:
        """Post a receive from the rank `source`, or any of `group`. A probe `takes` nothing."""

    def unread_by(self, rank: int) -> MismatchError | None:
        """The error for the messages that a device left behind when it returned, if it left any."""
        return None

    def close(self) -> None:  # noqa: B027 (a matcher may hold nothing)
        """The step is over. Let go of all that never matched."""


class LocalMatcher(Meetings, Mailboxes, Matcher):
    """Matches the calls of devices that are all in this process. Its halves share nothing."""

    def __init__(self, step: Waits, transport: Transport) -> None:
        Meetings.__init__(self, step, transport)
        Mailboxes.__init__(self, step, transport)

    def close(self) -> None:
        Meetings.close(self)
        Mailboxes.close(self)
