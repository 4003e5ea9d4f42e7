"""The words for calls that disagree and for waits that cannot end. Built only on failure."""

from collections.abc import Mapping, Sequence

from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.topology import Topology
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.advice import Advice
from parallel_device.runtime.failures.records import CallRecord, MemberRecord

_MAX_CALLS = 3  # that are listed of one device's operations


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


def explain_calls(
    topology: Topology, disagreement: DisagreementError, calls: Sequence[CallRecord]
) -> str:
    """As `explain_disagreement`, for the members of one collective."""
    if calls[0].alias:  # whose text has all that members must agree on
        disagreement = DisagreementError("call", list(map(str, calls)), calls[0].advice.same_calls)
    context = "" if disagreement.what == "call" else f" in {calls[0].name}"
    ranks = [call.rank for call in calls]
    return explain_disagreement(topology, disagreement, context, ranks, [c.site for c in calls])


def waiting_row(call: CallRecord, posted: Sequence[CallRecord], who: str) -> tuple[str, str]:
    """Say that a device in `call` waits for `who`. `posted` are the calls of its operations."""
    what = " or ".join(map(str, posted[:_MAX_CALLS]))
    if len(posted) > _MAX_CALLS:
        what += f" or {len(posted) - _MAX_CALLS} more"
    lines = dict.fromkeys(stacks.show(each.site) for each in posted[:_MAX_CALLS] if each.started)
    started = f", started at {' and '.join(lines)}" if lines else ""
    return f"waits for {who or 'itself'} in {what}", stacks.show(call.site) + started


def explain_deadlock(
    topology: Topology,
    waiting: Mapping[int, tuple[str, str]],
    gone: Sequence[MemberRecord],
    remedy: str | None,
    advice: Advice,
) -> str:
    """Say why each rank's `waiting_row` can never end. `gone` are awaited, and have returned."""
    rows = dict(waiting)
    for member in gone:
        last = member.recent[-1] if member.recent else None
        after = f"after {last}" if last else "without a collective or message call"
        rows[member.rank] = (f"returned {after}", last.place if last else "")
    if gone:
        who = topology.listing(sorted(member.rank for member in gone))
        verb = "has" if len(gone) == 1 else "have"
        headline = f"{who} {verb} returned, so {topology.listing(waiting)} would wait for ever"
        usual = advice.awaited_has_returned
    else:
        headline = "every unfinished device is waiting, so none can go on"
        usual = advice.all_wait
    return f"{headline}\n{topology.table(sorted(rows.items()))}\n{remedy or usual}"


def explain_unread(topology: Topology, to: int, sends: Sequence[CallRecord]) -> str:
    """Say that the rank `to` has returned without the messages of these calls."""
    count = "a message" if len(sends) == 1 else f"{len(sends)} messages"
    return (
        f"{topology.labels[to]} returned and left {count} unread\n{_calls(topology, sends)}\n"
        f"{sends[0].advice.unread}"
    )


def explain_unfit(topology: Topology, to: int, sends: Sequence[CallRecord]) -> str:
    """Say that the rank `to` waits for a message, although it has those of these calls."""
    return (
        f"{topology.labels[to]} has unread messages, but they do not fit its source, tag or group:"
        f"\n{_calls(topology, sends)}\n{sends[0].advice.unfit}"
    )


def explain_forgotten(topology: Topology, started: Sequence[CallRecord]) -> str:
    """Say that a device has returned without waiting for the operations of these calls."""
    count = "an operation" if len(started) == 1 else f"{len(started)} operations"
    return (
        f"{topology.labels[started[0].rank]} returned without waiting for {count} that it started"
        f"\n{_calls(topology, started)}\n{started[0].advice.forgotten}"
    )


def _calls(topology: Topology, calls: Sequence[CallRecord]) -> str:
    rows = dict.fromkeys((call.rank, (str(call), call.place)) for call in calls)
    return topology.table(rows)
