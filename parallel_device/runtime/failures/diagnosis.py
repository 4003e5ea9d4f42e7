"""The words for calls that disagree and for waits that cannot end. Built only on failure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from device_thread.errors import DeadlockError, MismatchError
from parallel_device.rules.agreement import DisagreementError
from parallel_device.runtime.failures import stacks

if TYPE_CHECKING:
    from parallel_device.rules.topology import Topology
    from parallel_device.runtime.member import Call
    from parallel_device.runtime.step import Step, Wait


def explain_disagreement(
    topology: Topology,
    disagreement: DisagreementError,
    context: str,
    ranks: Sequence[int],
    places: Sequence[stacks.Site | None] | None = None,
) -> str:
    """Say what differs, list every device's side, and give the remedy."""
    at = f", at {disagreement.where}" if disagreement.where else ""
    rows = zip(ranks, disagreement.sides, places or [None] * len(ranks), strict=True)
    table = topology.table((rank, (side, stacks.show(site))) for rank, side, site in rows)
    headline = f"devices disagree on the {disagreement.what}{context}{at}"
    return f"{headline}\n{table}\n{disagreement.remedy}"


def explain_calls(disagreement: DisagreementError, calls: Sequence[Call]) -> str:
    """As `explain_disagreement`, for the members of one collective."""
    context = "" if disagreement.what == "call" else f" in {calls[0].name}"
    ranks = [call.member.rank for call in calls]
    topology = calls[0].member.step.topology
    return explain_disagreement(topology, disagreement, context, ranks, [c.site for c in calls])


def explain_stuck(step: Step, stuck: Mapping[int, Wait]) -> tuple[type[Exception], str]:
    """The class and text of the error for waits that can never end."""
    waits = dict.fromkeys(stuck[rank] for rank in sorted(stuck))
    try:
        for wait in waits:
            wait.check()
    except MismatchError as mismatch:
        return MismatchError, str(mismatch)

    listing = step.topology.listing
    awaited = {wait: wait.awaited() for wait in waits}
    targets = {wait: listing(ranks) or "itself" for wait, ranks in awaited.items()}
    gone = step.returned.intersection(rank for ranks in awaited.values() for rank in ranks)
    rows = {}
    for rank, wait in stuck.items():
        call = step.members[rank].recent[-1]
        rows[rank] = (f"waits for {targets[wait]} in {call}", stacks.show(call.site))
    for rank in gone:
        recent = step.members[rank].recent
        last = f"after {recent[-1]}" if recent else "without a collective or message call"
        rows[rank] = (f"returned {last}", stacks.show(recent[-1].site) if recent else "")

    if gone:
        verb = "has" if len(gone) == 1 else "have"
        headline = f"{listing(gone)} {verb} returned, so {listing(stuck)} would wait for ever"
        remedy = (
            "Every member of a group must make each of its collectives, and every recv needs a "
            "send. Look for a loop or a branch that differs by device."
        )
    else:
        headline = "every unfinished device is waiting, so none can go on"
        remedy = (
            "Devices must make their calls in an order that fits together. "
            "To pass values round a ring, use shift."
        )
    remedy = next((wait.remedy for wait in waits if wait.remedy), remedy)
    return DeadlockError, f"{headline}\n{step.topology.table(sorted(rows.items()))}\n{remedy}"
