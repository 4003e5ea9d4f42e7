"""Telling in words how a run came about."""

import itertools
import linecache

from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.stress.controller import Switch, describe_place
from parallel_device.stress.delivery.questions import Overtaking
from parallel_device.stress.running import Run
from parallel_device.stress.trial import HOST

_SHOWN = 8  # of switches, and of late messages


def steps(run: Run) -> tuple[str, ...]:
    """How a run departed from the plain one."""
    trial, controller = run.trial, run.seen.controller
    lines = [] if trial.buffered or not run.seen.sent else ["every send waits for its recv"]
    for (step, rank, _), call in run.seen.injected:
        lines.append(
            f"{call} fails" if rank == HOST else f"in step {step}, CPU:{rank} fails in {call}"
        )
    lines += _the_last([_switch(switch) for switch in controller.switches], "switches")
    late = []
    for text, same in itertools.groupby(itertools.starmap(_overtaking, controller.overtakings)):
        times = len(list(same))
        late.append(text.replace("\n", f" ({times} times)\n", 1) if times > 1 else text)
    if trial.late and not late:
        lines.append("each receive and poll is put off until the other devices can go no further")
        if (first := controller.first_to_choose) is not None:
            place = describe_place((first.title, first.site))
            lines[-1] += f", from CPU:{first.rank}'s {place} on"
    return (*lines, *_the_last([text.rstrip() for text in late], "late arrivals"))


def crossing(name: str, lines: frozenset[stacks.Site | None]) -> str:
    """The warning for a collective whose members came from different lines."""
    return (
        f"{name} pairs up from different lines: {', '.join(sorted(map(stacks.show, lines)))}. "
        "If that is meant, give the calls one label=."
    )


def _the_last(lines: list[str], what: str) -> list[str]:
    if len(lines) <= _SHOWN:
        return lines
    return [f"there are {len(lines)} {what}, of which these are the last:", *lines[-_SHOWN:]]


def _switch(switch: Switch) -> str:
    chosen, plain = f"CPU:{switch.chosen}", f"CPU:{switch.plain}"
    if switch.moment.rank == HOST:
        return f"step {switch.step} begins on {chosen}"
    place = _, site = switch.place or ("", None)
    if switch.could_go_on:
        text = f"{plain} pauses before {describe_place(place)}, and {chosen} runs"
    else:
        after = f" after {describe_place(place)}" if site else ""
        text = f"{chosen} runs ahead of {plain} once CPU:{switch.moment.rank} has stopped{after}"
    return f"in step {switch.step}, {text}\n    {_source(site)}".rstrip()


def _overtaking(step: int, overtaking: Overtaking) -> str:
    call, winner, loser = overtaking
    place = describe_place((call.title, call.site))
    if winner is None:
        text = f"{_subject(loser, call)} is still under way at CPU:{call.rank}'s {place}"
    else:
        first, second = _subject(winner, call), _subject(loser, call)
        text = f"{first} overtakes {second} on its way to CPU:{call.rank}'s {place}"
    return f"in step {step}, {text}\n    {_source(call.site)}"


def _subject(call: CallRecord, asking: CallRecord) -> str:
    if call.name == "send" and call.rank != asking.rank:
        return f"CPU:{call.rank}'s message from {stacks.show(call.site)}"
    return f"the {call.title} from {stacks.show(call.site)}"


def _source(site: stacks.Site | None) -> str:
    return linecache.getline(site[0].co_filename, site[1]).strip() if site else ""
