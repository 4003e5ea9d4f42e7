"""Who says what a poll sees, where that is not left to chance."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation


class Referee(Protocol):
    """The stress runner has one. It is asked on the polling device's thread, and may block it."""

    @abstractmethod
    def is_done(self, call: CallRecord, operation: Operation[Any]) -> bool:
        """What `done` says."""

    @abstractmethod
    def first_done(self, call: CallRecord, operations: Sequence[Operation[Any]]) -> Operation[Any]:
        """Which of these `wait_any` gives, once a wait for one of them would end."""
