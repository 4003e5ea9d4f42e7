"""What a rank tells the host of its calls: when it returns, and when it has long been waiting."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from parallel_device.mpi.wire.portable import RemoteCall
from parallel_device.rules.rule import Rule

Verdict: TypeAlias = Callable[[], BaseException]
"""It makes an error, as an operation's `error` does."""


class OpenCollective(NamedTuple):
    """One to which, for all that the rank knows, some member has yet to come."""

    call: RemoteCall
    group: int  # its fingerprint
    number: int  # among the group's collectives
    rule: Rule
    label: str | None


class OpenMessage(NamedTuple):
    """A receive without a message, or a send without room, with its operation's answers."""

    call: RemoteCall
    awaited: Collection[int]
    is_receive: bool
    remedy: str | None


class Blocked(NamedTuple):
    """A wait that only another rank can end."""

    call: RemoteCall
    operations: list[int | OpenMessage]  # a number is an index of the report's `collectives`
    earlier_error: Verdict | None  # of a started operation that nobody has waited for


@dataclass
class Report:
    """One rank's state at one moment. Counts are by rank, or by a group's fingerprint."""

    packets_sent: dict[int, int] = field(default_factory=dict)
    packets_received: dict[int, int] = field(default_factory=dict)
    messages_sent: dict[int, tuple[int, RemoteCall]] = field(default_factory=dict)  # and the last
    messages_read: dict[int, int] = field(default_factory=dict)
    agreed: dict[int, int] = field(default_factory=dict)
    collectives: list[OpenCollective] = field(default_factory=list)
    # The ranks and the context of their groups, but for the one of everyone.
    groups: dict[int, tuple[tuple[int, ...], int]] = field(default_factory=dict)
    blocked: Blocked | None = None

    def waits_for_itself(self) -> bool:
        """Whether it is blocked on messages that no other rank could send or read."""
        return self.blocked is not None and all(
            isinstance(each, OpenMessage) and not each.awaited for each in self.blocked.operations
        )
