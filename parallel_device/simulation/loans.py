"""Noticing a change to an array that a started collective has borrowed.

On real devices that gives wrong numbers now and then. Here there is time to look. A lent
phantom is kept alive, as its memory would be.
"""

import zlib
from typing import Any

import numpy as np

from device_thread.errors import FailedPreconditionError
from parallel_device.rules.leaves import Array, is_phantom
from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import CallRecord


class Loans:
    """The arrays of one step's started collectives. Only the member that has the turn uses it."""

    def __init__(self) -> None:
        self.broken: str | None = None  # what was said of the first change
        # By call, each with the name of its argument and its checksum.
        self._lent: dict[CallRecord, list[tuple[str, Array, int]]] = {}

    def lend(self, call: CallRecord, leaves: list[Any]) -> None:
        """A collective starts."""
        self._lent[call] = _noted("x", leaves)

    def renew(self, call: CallRecord, offer: Offer) -> None:
        """The collective itself has written to `out`, which may be `x` too."""
        if call in self._lent:
            self._lent[call] = _noted("out", offer.out or []) + _noted("x", offer.leaves)

    def take_back(self, wait: CallRecord, device: str) -> None:
        """Its device waits for it."""
        call = wait.awaits
        assert call is not None
        for name, array, before in self._lent.pop(call, ()):
            if _checksum(array) != before:
                remedy = "Start it with x.copy(), or change" if name == "x" else "Change"
                text = (
                    f"{name} was changed before the wait for {call}, which started at "
                    f"{call.place}. {device} changed it between that line and "
                    f"{stacks.show(wait.site)}. A started collective borrows {name} until its "
                    f"wait returns. {remedy} {name} afterwards."
                )
                self.broken = self.broken or text
                raise FailedPreconditionError(text)


def _noted(name: str, leaves: list[Any]) -> list[tuple[str, Array, int]]:
    return [(name, x, _checksum(x)) for x in leaves if isinstance(x, np.ndarray) or is_phantom(x)]


def _checksum(x: Array) -> int:
    return 0 if is_phantom(x) else zlib.crc32(x.tobytes())
