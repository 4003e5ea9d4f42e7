"""The one interface through which device code waits."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any

from parallel_device.rules.topology import available_cores
from parallel_device.runtime.tracing.events import Span

if TYPE_CHECKING:
    from parallel_device.runtime.matching.mailboxes import Message
    from parallel_device.runtime.matching.meetings import Meeting
    from parallel_device.runtime.member import Call, Member


class Pace:
    """How time passes for the members of a step. Every wait of theirs goes through it.

    This one blocks their threads, on the real clock.
    """

    crew_size = available_cores()
    """How many members may work on one large collective at once."""
    buffer_bytes = 64 << 20
    buffer_messages = 10_000
    """What one sender may have in flight before `send` blocks."""

    def park(self, member: Member) -> None:
        """Block the calling member until `unpark`, which may have come already."""
        if member.step.recorders:
            self.park_for(member, math.inf)
        else:
            member.gate.park()

    def park_for(self, member: Member, seconds: float) -> bool:
        """As `park`, but it may return False after `seconds`."""
        with Span(member, "wait", "wait"):
            return member.gate.wait(seconds)

    def unpark(self, member: Member) -> None:
        """End one `park`. It never blocks, and may be called under the step's lock."""
        member.gate.open()

    def now(self, member: Member) -> float:
        """The member's clock, in seconds."""
        return time.monotonic()

    # The rest tell a simulator what happens. On real devices it takes its own time.

    def dismiss(self, meeting: Meeting, by: Member) -> None:
        """Let the members of a finished collective go. `by` is the one that is not parked."""
        meeting.offers = []  # a member that is slow to wake must not keep everybody's data alive
        for call in meeting.calls:
            if call.member is not by:
                self.unpark(call.member)

    def on_meeting(self, meeting: Meeting) -> None:
        """All members have arrived, and the rule is about to be applied."""

    def on_checkpoint(self, call: Call, leaves: list[Any] | None) -> None:
        """A member has reached a cancellation point, with the leaves that it is about to send."""

    def on_work(self, member: Member, seconds: float, flops: float, nbytes: float) -> None:
        """A member declares computation."""

    def on_return(self, member: Member) -> None:
        """A member's function has returned or raised."""

    def on_send(self, message: Message) -> None:
        """A message sets out."""

    def on_receive(self, member: Member, message: Message) -> None:
        """A member has matched a message."""

    def on_stop(self) -> None:
        """The step has been stopped. Called under its lock, perhaps more than once."""


REAL_TIME = Pace()
