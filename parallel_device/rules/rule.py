"""What a rule is, and how a collective is checked and then computed over all members' trees."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray  # quicker than `np.ndarray`, on the way of every leaf

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import agreement, trees
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.arrays import Jobs
from parallel_device.rules.leaves import SCALARS, Array, Leaf, UnfitLeafError
from parallel_device.rules.trees import Restorers, Structure

# Any member may be the one that computes, so nobody's `np.errstate` may apply. Running in a copy
# of this context is several times cheaper than entering `np.errstate`.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")

SAME_CALLS = "Every member of a group must make the same calls in the same order."


@dataclasses.dataclass(frozen=True, slots=True)
class Rule(ABC):
    """The meaning of one collective. Its fields are the options on which members must agree.

    It works on one column at a time: a leaf of every giving member. A column has one dtype, and
    is all arrays, all stand-ins for arrays or all Python scalars.
    """

    name: ClassVar[str]
    has_root: ClassVar[bool] = False  # it has a `giver` or a `receiver`
    is_elementwise: ClassVar[bool] = False  # and all who get a result get the same one
    takes_objects: ClassVar[bool] = False  # leaves that are no arrays, which it gets pickled

    def check(self, column: Sequence[Leaf], computation: Computation) -> Any:
        """Refuse a column that does not fit, or return a plan: whatever `compute` needs of this.

        It never reads an array's elements, so phantoms do as well as arrays. The plan holds no
        leaf and never changes, since all threads use it for later columns of the same dtype and
        shapes. Only if a member has `own` or `out` is it not remembered.
        """
        return None

    @abstractmethod
    def compute(
        self, column: Sequence[Leaf], plan: Any, computation: Computation
    ) -> Sequence[Leaf]:
        """Each member's result for a column that has passed `check`."""

    def giver(self) -> int | None:
        """The only member whose `x` counts, or `None` if all do."""
        return None

    def receiver(self) -> int | None:
        """The only member that gets a result, or `None` if all do."""
        return None

    def check_own(self, computation: Computation) -> None:  # noqa: B027 (few rules need it)
        """Check the members' `own` before any column. Called only if one of them has it."""

    def prepare(self, computation: Computation) -> None:  # noqa: B027 (few rules need it)
        """Compute what is common to all columns. Called only if a member has `own` or `out`."""

    def options(self) -> dict[str, Any]:
        """The options by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@functools.lru_cache(maxsize=1024)
def rule_of(kind: Callable[..., Rule], *options: Hashable) -> Rule:
    """`kind(*options)`, as one object for all members, so that their calls match by identity."""
    return kind(*options)


@dataclasses.dataclass(slots=True)
class Offer:
    """One member's side of a collective. `compute` fills in `result` and `reply`."""

    rule: Rule
    label: str | None
    leaves: list[Leaf]
    structure: Structure
    own: Any = None  # what may differ by member: a weight, piece lengths, or a giver's restorers
    out: list[Array] | None = None
    result: Any = None
    reply: Any = None  # what the member learns besides its result
    is_remote: bool = False  # its member is in another process, so its result may be left out
    # These two stay in the member's own process.
    restorers: Restorers | None = None  # for its result
    function: Callable[[Any, Any], Any] | None = None  # an operator that is the user's own code


@dataclasses.dataclass(slots=True)
class Computation:
    """A collective on its way from `check` to `compute`."""

    offers: Sequence[Offer]
    size: int
    giver: int | None
    # For each leaf: its column as given, the same in one dtype, and the rule's plan for it.
    checked: list[tuple[Sequence[Leaf], Sequence[Leaf], Any]]
    jobs: Jobs
    has_own: bool  # some member gave the option that may differ by member
    has_out: bool  # some member gave buffers for its result
    weights: list[float] | None = None  # of a weighted mean
    index: int = 0  # of the leaf being computed


def check(offers: Sequence[Offer]) -> Computation:
    """Require that the offers make one collective, from their headers alone.

    It raises `DisagreementError` or `InvalidArgumentError`. It reads no array's elements and
    changes no offer, so every array may be a phantom.
    """
    rule, label = offers[0].rule, offers[0].label
    giver = rule.giver()
    structure = offers[giver or 0].structure
    has_own = has_out = False
    everyones_leaves = []
    for offer in offers:
        if (offer.rule is not rule and offer.rule != rule) or offer.label != label:
            same_call(offers)
        if giver is None and offer.structure != structure:
            same_call(offers)  # which says more
            agreement.same_structure([(each.leaves, each.structure) for each in offers], "x")
        if offer.own is not None:
            has_own = True
        if offer.out is not None:
            has_out = True
        everyones_leaves.append(offer.leaves)
    if giver is not None:
        everyones_leaves = [everyones_leaves[giver]]
    computation = Computation(offers, len(offers), giver, [], [], has_own, has_out)
    if has_own:
        rule.check_own(computation)
    checked = computation.checked
    try:
        for given in zip(*everyones_leaves):  # noqa: B905 (equal, and `strict` is slow)
            column: Sequence[Leaf] = given
            first = given[0]
            for leaf in given:
                if type(leaf) is not ndarray or leaf.dtype != first.dtype:
                    column = agreement.same_dtype(given)
                    break
            checked.append((given, column, rule.check(column, computation)))
    except DisagreementError as disagreement:
        disagreement.where = _where(structure, len(checked))
        raise
    except UnfitLeafError as unfit:
        where = trees.path("x", structure, len(checked))
        raise InvalidArgumentError(f"in {rule.name}, {where} {unfit}") from None
    return computation


def compute(computation: Computation) -> Jobs:
    """Set every offer's result and reply, once. The results are whole when the jobs have run.

    It raises as `check` does, for what headers cannot show: replicas whose values differ, and
    buffers that overlap.
    """
    offers, giver = computation.offers, computation.giver
    rule, structure = offers[0].rule, offers[giver or 0].structure
    if computation.has_own or computation.has_out:
        rule.prepare(computation)
    rows = []
    try:
        for given, column, plan in computation.checked:
            row = rule.compute(column, plan, computation)
            if column is not given:
                row = in_kind(row, given if giver is None else [given[0]] * computation.size)
            rows.append(row)
            computation.index += 1
    except DisagreementError as disagreement:
        disagreement.where = _where(structure, computation.index)
        raise
    receiver = rule.receiver()
    for position in range(computation.size) if receiver is None else (receiver,):
        offer = offers[position]
        if structure is None:
            offer.result = rows[0][position]
        elif not offer.is_remote:
            # A member's own structure keeps the order of its own dict keys.
            own = offer.structure if giver is None else structure
            assert own is not None
            offer.result = own.unflatten(map(itemgetter(position), rows))
    return computation.jobs


def _where(structure: Structure, index: int) -> str:
    return trees.path("x", structure, index) if structure else ""


def in_kind(results: Sequence[Leaf], given: Sequence[Leaf]) -> list[Leaf]:
    """A member who gave a Python or a NumPy scalar gets a scalar result as the same kind."""
    row = list(results)
    for position, result in enumerate(results):
        if type(result) is ndarray and result.ndim == 0:
            if type(given[position]) in SCALARS:
                row[position] = result.item()
            elif isinstance(given[position], np.generic):
                row[position] = result[()]
    return row


def same_call(offers: Sequence[Offer]) -> None:
    """Require that members made the same call, with the same label and options."""
    first = offers[0]
    for offer in offers:
        if offer.rule != first.rule or offer.label != first.label:
            break
    else:
        return
    if any(offer.rule.name != first.rule.name for offer in offers):
        what, remedy = "call", SAME_CALLS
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
