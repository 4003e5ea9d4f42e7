"""Watching a step. Traces, the simulator and the stress runner do it; a plain step has nobody."""

from collections.abc import Sequence
from typing import Any

from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation


class Observer:
    """Hears what devices do, on the thread that does it and never under the step's lock."""

    def on_begin(self, rank: int) -> None:
        """A device is about to call the step's function."""

    def on_return(self, rank: int, error: BaseException | None) -> None:
        """The function has returned or raised."""

    def on_abandon(self, rank: int) -> None:
        """The host has given up on a device, whose thread may go on."""

    def on_call(self, call: CallRecord) -> None:
        """A call begins that may block or start an operation."""

    def on_call_end(self, call: CallRecord, error: BaseException | None) -> None:
        """Any call returns or raises."""

    def on_checkpoint(self, call: CallRecord, leaves: list[Any] | None) -> None:
        """A device is at a cancellation point, with the leaves that it is about to send."""

    def on_lend(self, call: CallRecord, offer: Offer) -> None:
        """A started collective borrows the offer's arrays, until its wait returns."""

    def on_complete(self, operations: Sequence[Operation[Any]]) -> None:
        """These operations, of any devices, are about to be done."""
