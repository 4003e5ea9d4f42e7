"""`compute(check(offers))`, by shorter ways for the calls that programs repeat most.

A short way is for offers that are seen to agree. All others take the long way, which explains.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray  # quicker than `np.ndarray`, on the way of every leaf

from device_thread.errors import InvalidArgumentError
from parallel_device.rules import bundles
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.arrays import Jobs
from parallel_device.rules.leaves import SCALARS, SIMPLE, Leaf, UnfitLeafError
from parallel_device.rules.rule import Computation, Offer, check, compute, in_kind

_MOST_PLANS = 256

# By signature, the plans of calls that have passed their check, each in a tuple since it may be
# `None`. Each use is atomic.
_plans: dict[object, tuple[Any]] = {}


def perform(offers: Sequence[Offer]) -> Jobs:
    """Check a collective and set its results, which are whole once the jobs have run."""
    first = offers[0]
    rule, label = first.rule, first.label
    if first.structure is not None or rule.has_root:
        return _perform_on_trees(offers)
    column, example = [], first.leaves[0]
    kind = type(example)
    for offer in offers:
        if offer.structure is not None or offer.own is not None or offer.out is not None:
            break
        if (offer.rule is not rule and offer.rule != rule) or offer.label != label:
            break
        [leaf] = offer.leaves
        if type(leaf) is not kind:
            break
        if kind is ndarray and (leaf.dtype != example.dtype or leaf.shape != example.shape):
            break
        column.append(leaf)
    else:
        if kind is ndarray or kind in SIMPLE:
            return perform_on(column, offers)
    return compute(check(offers))


def perform_on(column: list[Leaf], offers: Sequence[Offer]) -> Jobs:
    """`perform`, where all make one call with these leaves, which differ only in their values."""
    rule, first, size = offers[0].rule, column[0], len(column)
    kind, given = type(first), column
    if kind is ndarray:
        signature: object = rule, size, first.dtype, first.dtype.num, first.shape
    else:
        signature = None if kind is int else (rule, size, kind)  # an int's value needs a check
        if kind not in SCALARS:
            column = list(map(np.asarray, given))
    computation = Computation(offers, size, None, [], [], False, False)
    [plan] = _plans.get(signature) or _plan(signature, column, computation)
    results = rule.compute(column, plan, computation)
    if column is not given:
        results = in_kind(results, given)
    for position, offer in enumerate(offers):
        offer.result = results[position]
    return computation.jobs


def _plan(signature: object, column: list[Leaf], computation: Computation) -> tuple[Any]:
    rule = computation.offers[0].rule
    try:
        known = (rule.check(column, computation),)
    except UnfitLeafError as unfit:
        raise InvalidArgumentError(f"in {rule.name}, x {unfit}") from None
    if signature is not None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[signature] = known
    return known


def _perform_on_trees(offers: Sequence[Offer]) -> Jobs:
    first = offers[0]
    if first.rule.is_elementwise and len(first.leaves) >= bundles.FEWEST:
        forms = bundles.forms_of(first.leaves)
        layout = bundles.layout_for(forms)
        if (
            layout.bundles
            and all(each.out is None and each.structure == first.structure for each in offers)
            and all(bundles.forms_of(each.leaves) == forms for each in offers[1:])
        ):
            with contextlib.suppress(DisagreementError, InvalidArgumentError):
                return _perform_bundled(offers, layout)
    return compute(check(offers))


def _perform_bundled(offers: Sequence[Offer], layout: bundles.Layout) -> Jobs:
    """An error from here may name the wrong leaf."""
    packed = [
        Offer(o.rule, o.label, layout.pack(o.leaves), layout.structure, o.own) for o in offers
    ]
    jobs = compute(check(packed))
    receiver = offers[0].rule.receiver()
    totals = layout.unpack(packed[receiver or 0].result)
    for offer in offers if receiver is None else [offers[receiver]]:
        if offer.structure is not None and not offer.is_remote:
            offer.result = offer.structure.unflatten(totals)
    return jobs
