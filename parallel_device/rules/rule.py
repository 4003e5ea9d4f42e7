"""What a rule is, and how one is applied to all members' trees."""

from __future__ import annotations

import contextvars
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import agreement, trees
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.arrays import Jobs
from parallel_device.rules.leaves import SCALARS, Array, Leaf, UnfitLeafError
from parallel_device.rules.trees import Structure

# Any member may be the one that computes, so nobody's `np.errstate` may apply. Running in a copy
# of this context is several times cheaper than entering `np.errstate`.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


@dataclasses.dataclass(slots=True)
class Rule(ABC):
    """The meaning of one collective. Its fields are the options on which members must agree."""

    name: ClassVar[str]

    @abstractmethod
    def apply(self, column: Sequence[Leaf], meeting: Computation) -> Sequence[Leaf]:
        """Check one leaf of every giving member, and return each member's result for it.

        The column has one dtype, and is either all arrays or all Python scalars.
        """

    def giver(self) -> int | None:
        """The only member whose `x` counts, or `None` if all do."""
        return None

    def receiver(self) -> int | None:
        """The only member that gets a result, or `None` if all do."""
        return None

    def prepare(self, meeting: Computation) -> None:  # noqa: B027 (most rules have nothing to do)
        """Check and work out whatever is common to all leaves."""

    def options(self) -> dict[str, Any]:
        """The options by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclasses.dataclass(slots=True)
class Offer:
    """One member's side of a collective. Whoever holds the meeting fills in the last two fields."""

    rule: Rule
    label: str | None
    leaves: list[Leaf]
    structure: Structure
    own: Any = None  # the option that may differ by member: a weight, or piece lengths
    out: list[Array] | None = None
    result: Any = None
    reply: Any = None  # what the member learns besides its result


@dataclasses.dataclass(slots=True)
class Computation:
    """What a rule knows about the meeting in which it is applied."""

    offers: Sequence[Offer]
    size: int
    jobs: Jobs
    index: int = 0  # of the leaf at hand
    has_out: bool = False  # some member gave buffers for its result
    prepared: Any = None  # whatever `Rule.prepare` left for `Rule.apply`


def perform(offers: Sequence[Offer]) -> Jobs:
    """Check a collective, and set every offer's result. The results are whole once the jobs ran."""
    first = offers[0]
    rule = first.rule
    for offer in offers:
        if offer.rule is not rule or offer.label != first.label:
            same_call(offers)
            break
    giver, receiver = rule.giver(), rule.receiver()
    givers = offers if giver is None else [offers[giver]]
    structure = givers[0].structure
    everyones_leaves = []
    for offer in givers:
        if offer.structure != structure:
            agreement.same_structure([(each.leaves, each.structure) for each in givers])
        everyones_leaves.append(offer.leaves)
    meeting = Computation(offers, len(offers), [])
    rule.prepare(meeting)
    rows = []
    try:
        for column in zip(*everyones_leaves):  # noqa: B905 (equal, and `strict` is slow)
            rows.append(_apply(rule, column, meeting))
            meeting.index += 1
    except DisagreementError as disagreement:
        disagreement.where = trees.path("x", structure, meeting.index) if structure else ""
        raise
    except UnfitLeafError as unfit:
        where = trees.path("x", structure, meeting.index)
        raise InvalidArgumentError(f"in {rule.name}, {where} {unfit}") from None
    for position in range(len(offers)) if receiver is None else (receiver,):
        offer = offers[position]
        if structure is None:
            offer.result = rows[0][position]
        else:
            # A member's own structure keeps the order of its own dict keys.
            own = offer.structure if giver is None else structure
            offer.result = trees.unflatten(own, [row[position] for row in rows])
    return meeting.jobs


def _apply(rule: Rule, column: Sequence[Leaf], meeting: Computation) -> Sequence[Leaf]:
    first = column[0]
    for leaf in column:
        if type(leaf) is not np.ndarray or leaf.dtype != first.dtype:
            break
    else:
        return rule.apply(column, meeting)
    results = rule.apply(agreement.same_dtype(column), meeting)
    given = column if len(column) == meeting.size else [first] * meeting.size
    return [_in_kind(result, leaf) for result, leaf in zip(results, given, strict=True)]


def _in_kind(result: Leaf, given: Leaf) -> Leaf:
    """A member who gave a Python or a NumPy scalar gets a scalar result as the same kind."""
    if type(result) is np.ndarray and result.ndim == 0:
        if type(given) in SCALARS:
            return result.item()
        if isinstance(given, np.generic):
            return result[()]
    return result


def same_call(offers: Sequence[Offer]) -> None:
    """Require that members made the same call, with the same label and options."""
    first = offers[0]
    for offer in offers:
        if offer.rule != first.rule or offer.label != first.label:
            break
    else:
        return
    if any(offer.rule.name != first.rule.name for offer in offers):
        what, remedy = "call", "Every member of a group must make the same calls in the same order."
    elif offer.label != first.label:
        what, remedy = "label", "Every member must make its labelled calls in the same order."
    else:
        ours, theirs = first.rule.options(), offer.rule.options()
        option = next(name for name in ours if ours[name] != theirs[name])
        what = "operator" if option == "op" else option
        remedy = f"Every device must pass the same {option}."
    sides = [spell(o.rule.name, o.rule.options() | {"label": o.label}) for o in offers]
    raise DisagreementError(what, sides, remedy)


def spell(name: str, options: dict[str, Any]) -> str:
    """A call as a user would write it, without the data and the options that are `None`."""
    given = (f"{key}={checks.shown(value)}" for key, value in options.items() if value is not None)
    return f"{name}({', '.join(given)})"
