"""Where the virtual time went, as it is being spent."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.failures.stacks import Site
from parallel_device.simulation.links import Phase

Account: TypeAlias = Literal["compute", "transfer", "wait"]


@dataclass(slots=True)
class SiteTotals:
    """The sums over all devices for one call on one line."""

    site: Site | None
    ranks: set[int] = field(default_factory=set)
    calls: int = 0
    transfer: float = 0.0
    wait: float = 0.0
    bytes_sent: float = 0.0


class Accounts:
    """Totals by device and by call site. Only whoever has the turn adds to them."""

    def __init__(self, devices: int) -> None:
        self.seconds: dict[Account, list[float]] = {
            account: [0.0] * devices for account in ("compute", "transfer", "wait")
        }
        self.overlapped = [0.0] * devices  # the part of `compute` that hid a started transfer
        self.bytes_sent = np.zeros(devices)
        self.waited_for = [0.0] * devices  # by the others, in sum
        self.sites: dict[tuple[str, str | None, object], SiteTotals] = {}  # by call, label and line

    def charge(self, rank: int, account: Account, seconds: float, call: CallRecord | None) -> None:
        """Book a device's time, and that of the call in which it spent it."""
        self.seconds[account][rank] += seconds
        if call is not None:
            totals = self._site(call)
            if account == "wait":
                totals.wait += seconds
            else:
                totals.transfer += seconds

    def blame(self, rank: int, seconds: float) -> None:
        """Note that a device kept another waiting."""
        self.waited_for[rank] += seconds

    def count(self, call: CallRecord) -> None:
        """Note one device's call."""
        self._site(call).calls += 1

    def add_traffic(self, plan: Sequence[Phase], call: CallRecord) -> None:
        """Book the bytes of a transfer."""
        for phase in plan:
            self.bytes_sent[phase.senders] += phase.sent
            self._site(call).bytes_sent += float(phase.sent.sum())

    def _site(self, call: CallRecord) -> SiteTotals:
        site = call.site  # whose code object would be slow to hash
        key = call.name, call.label, site and (site[0].co_filename, site[0].co_name, site[1])
        totals = self.sites.get(key)
        if totals is None:
            totals = self.sites[key] = SiteTotals(site)
        totals.ranks.add(call.rank)
        return totals
