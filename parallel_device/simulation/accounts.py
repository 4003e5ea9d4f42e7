"""Where the virtual time went, as it is being spent."""

import copy
import dataclasses
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.simulation.paths import Leg, OnPath
from parallel_device.simulation.plans import Plan

Account: TypeAlias = Literal[
    "compute",
    "transfer",
    "wait",
    "overlapped",  # the part of `compute` that hid a started transfer
    "buffer_wait",  # the part of `wait` for which a send had no room in the buffer
    "slowness",  # what it added to the critical path by computing for longer than others
    "bytes_sent",
    "flops",
]


@dataclass(slots=True)
class SiteTotals:
    """The sums over all devices for one call on one line."""

    name: str  # of the call, with its label
    place: stacks.Place
    ranks: set[int] = field(default_factory=set)
    algorithms: set[str] = field(default_factory=set)
    calls: int = 0
    transfer: float = 0.0
    wait: float = 0.0
    bytes_sent: float = 0.0

    def count(self, plan: Plan) -> None:
        """Note one device's call."""
        self.calls += 1
        if plan.algorithm is not None and plan.phases:
            self.algorithms.add(plan.algorithm)


class Accounts:
    """Totals by device, by call site and on the path. Only whoever has the turn adds to them."""

    def __init__(self, devices: int) -> None:
        self.by_rank: dict[Account, list[float]] = {a: [0.0] * devices for a in get_args(Account)}
        self.sites: dict[tuple[str, str | None, stacks.Place], SiteTotals] = {}  # with the label
        self.path: dict[OnPath, float] = {}

    def site(self, call: CallRecord) -> SiteTotals:
        """The totals of a call's line."""
        label = None if call.alias else call.label
        key = call.title, label, stacks.place(call.site)
        totals = self.sites.get(key)
        if totals is None:
            name = call.title if label is None else f"{call.title} {label!r}"
            totals = self.sites[key] = SiteTotals(name, key[2])
        totals.ranks.add(call.rank)
        return totals

    def add_traffic(self, plan: Plan, site: SiteTotals) -> None:
        """Book the bytes of a transfer."""
        bytes_sent = self.by_rank["bytes_sent"]
        for rank, nbytes in plan.sent:
            bytes_sent[rank] += nbytes
            site.bytes_sent += nbytes

    def with_path(
        self, last: Leg, computed: Sequence[float], slowdowns: Mapping[int, float]
    ) -> tuple[dict[OnPath, float], list[float]]:
        """The entries of `path` that a step changes, and `slowness` after it. It changes neither.

        A device's slowness is its computation on the path, less what that would be at the pace of
        the median of the others, or without its slowdown. `computed` has each one's seconds.
        """
        added: defaultdict[OnPath, float] = defaultdict(float)
        on_path: defaultdict[int, float] = defaultdict(float)
        for leg in last.back():
            on_path[leg.rank] += leg.computed
            for key, seconds in leg.parts():
                added[key] += seconds
        slowness, in_order = self.by_rank["slowness"].copy(), sorted(computed)
        usual = statistics.median(in_order[:-1] or in_order)  # of the others, for any above it
        for rank, seconds in on_path.items():
            pace = usual / computed[rank] if computed[rank] > usual else 1
            slowness[rank] += seconds * (1 - min(pace, 1 / slowdowns.get(rank, 1)))
        return {key: self.path.get(key, 0.0) + time for key, time in added.items()}, slowness

    def snapshot(self) -> "Accounts":
        """The totals as they are now, even while a step adds to them."""
        taken = copy.copy(self)
        taken.by_rank = {account: totals.copy() for account, totals in self.by_rank.items()}
        taken.sites = {
            key: dataclasses.replace(
                site, ranks=site.ranks.copy(), algorithms=site.algorithms.copy()
            )
            for key, site in self.sites.copy().items()
        }
        taken.path = self.path.copy()
        return taken

    def since(self, earlier: "Accounts") -> "Accounts":
        """What has been added after a snapshot."""
        added = self.snapshot()
        for account, totals in earlier.by_rank.items():
            added.by_rank[account] = [
                a - b for a, b in zip(added.by_rank[account], totals, strict=True)
            ]
        for key, before in earlier.sites.items():
            site = added.sites[key]
            site.calls -= before.calls
            site.transfer -= before.transfer
            site.wait -= before.wait
            site.bytes_sent -= before.bytes_sent
        added.path = dict(Counter(added.path) - Counter(earlier.path))
        return added
