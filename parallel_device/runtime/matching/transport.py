"""How data gets from one device to another, once the calls have matched."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from parallel_device.rules.arrays import Jobs
from parallel_device.rules.cores import available_cores
from parallel_device.rules.mesh import Group
from parallel_device.rules.performing import perform
from parallel_device.rules.rule import Offer
from parallel_device.runtime.matching.messages import Message
from parallel_device.runtime.operation import Operation


class Transport:
    """This one is shared memory, where data is there as soon as it has been computed.

    One that takes time answers False to a delivery, and completes the operations itself later.
    """

    is_eager = False
    """Whether a started collective is computed as soon as it matches, and not by a waiter."""
    buffer_bytes = 64 << 20
    buffer_messages = 10_000
    """What one sender may have unread before a `send` has to wait."""

    @cached_property
    def workers(self) -> int:
        """How many members may work on one large collective at once."""
        return available_cores()

    def apply(self, group: Group, offers: Sequence[Offer]) -> Jobs:
        """Check a collective and set its results, which are whole once the jobs have run."""
        return perform(offers)

    def deliver(
        self, group: Group, offers: Sequence[Offer], operations: Sequence[Operation[Any]]
    ) -> bool:
        """Bring a collective's results, or errors, to its members. Say whether they are there."""
        return True

    def dispatch(self, message: Message) -> None:
        """A message sets out."""

    def deliver_message(self, message: Message, to: Operation[Any], is_taken: bool) -> bool:
        """Bring a message to a receive, or show it to a probe. Return whether it is there."""
        return True


SHARED_MEMORY = Transport()
