"""Noticing a change to an array that a started collective has borrowed.

On real devices that gives wrong numbers now and then. Here there is time to look. A lent
phantom is kept alive, as its memory would be.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from device_thread.errors import FailedPreconditionError
from parallel_device.rules.leaves import Array, is_phantom
from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import CallRecord


class _Loan:
    """The arrays of one started collective, each with the name of its argument."""

    def __init__(self, offer: Offer) -> None:
        named = [("out", x) for x in offer.out or ()] + [("x", x) for x in offer.leaves]
        self._arrays = [
            (name, x) for name, x in named if isinstance(x, np.ndarray) or is_phantom(x)
        ]
        self.changed: str | None = None  # the name of the first that was found to differ
        self.renew()

    def renew(self) -> None:
        """Accept the arrays as they are now."""
        self._checksums = [_checksum(x) for _, x in self._arrays]

    def check(self) -> None:
        """Look for a change since then."""
        for (name, x), before in zip(self._arrays, self._checksums, strict=True):
            if self.changed is None and _checksum(x) != before:
                self.changed = name


class Loans:
    """The arrays of one step's started collectives. Only the member that has the turn uses it."""

    def __init__(self) -> None:
        self.broken: str | None = None  # what was said of the first change
        self._until_wait: dict[CallRecord, _Loan] = {}
        self._until_computed: dict[int, _Loan] = {}  # by the `id` of the offer

    def lend(self, call: CallRecord, offer: Offer) -> None:
        """A collective starts."""
        self._until_wait[call] = self._until_computed[id(offer)] = _Loan(offer)

    def before_collective(self, offers: Sequence[Offer]) -> None:
        """It is about to fill `out`, which would hide a change. That may be anybody's `x` too."""
        if self._until_computed and _writes(offers):
            for offer in offers:
                if loan := self._until_computed.get(id(offer)):
                    loan.check()

    def after_collective(self, offers: Sequence[Offer]) -> None:
        """What it has written itself is no change."""
        if self._until_computed:
            has_written = _writes(offers)
            for offer in offers:
                if (loan := self._until_computed.pop(id(offer), None)) and has_written:
                    loan.renew()

    def take_back(self, wait: CallRecord, device: str) -> None:
        """Its device waits for it."""
        call = wait.awaits
        assert call is not None
        loan = self._until_wait.pop(call, None)
        if loan is None:
            return
        loan.check()
        if name := loan.changed:
            remedy = "Start it with x.copy(), or change" if name == "x" else "Change"
            text = (
                f"{name} was changed before the wait for {call}, which started at "
                f"{call.place}. {device} changed it between that line and "
                f"{stacks.show(wait.site)}. A started collective borrows {name} until its "
                f"wait returns. {remedy} {name} afterwards."
            )
            self.broken = self.broken or text
            raise FailedPreconditionError(text)


def _writes(offers: Sequence[Offer]) -> bool:
    return any(offer.out is not None for offer in offers)


def _checksum(x: Array) -> int:
    return 0 if is_phantom(x) else zlib.crc32(x.tobytes())
