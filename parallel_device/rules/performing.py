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
from parallel_device.rules.leaves import SCALARS, Leaf, UnfitLeafError
from parallel_device.rules.rule import Computation, Offer, check, compute, in_kind

_NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefdgFDG")
_MOST_PLANS = 256

# By signature, the plans of calls that have passed their check. Each use of it is atomic.
_plans: dict[object, tuple[Any]] = {}


def perform(offers: Sequence[Offer]) -> Jobs:
    """Check a collective and set its results, which are whole once the jobs have run."""
    first = offers[0]
    rule, label, structure = first.rule, first.label, first.structure
    for offer in offers:
        if (
            (offer.rule is not rule and offer.rule != rule)
            or offer.label != label
            or offer.structure != structure
            or offer.out is not None
            or (offer.own is not None and structure is None)
        ):
            break
    else:
        if structure is None and not rule.has_root:
            return perform_on([offer.leaves[0] for offer in offers], offers)
        if rule.is_elementwise and len(first.leaves) >= bundles.FEWEST:
            with contextlib.suppress(DisagreementError, InvalidArgumentError):
                return _perform_bundled(offers)
    return compute(check(offers))


def perform_on(column: list[Leaf], offers: Sequence[Offer]) -> Jobs:
    """`perform`, where all members make one call, give these leaves, and get one each."""
    rule, first, size = offers[0].rule, column[0], len(column)
    kind = type(first)
    if kind is ndarray:
        dtype, shape = first.dtype, first.shape
        for leaf in column:
            if type(leaf) is not kind or leaf.dtype != dtype or leaf.shape != shape:
                return compute(check(offers))
        signature: object = rule, size, dtype, shape
    elif (kind in SCALARS or kind in _NUMPY_NUMBERS) and len(set(map(type, column))) == 1:
        # Whether an int fits depends on its value, so each call is checked.
        signature = None if kind is int else (rule, size, kind)
    else:
        return compute(check(offers))
    arrays = list(map(np.asarray, column)) if kind in _NUMPY_NUMBERS else column
    computation = Computation(offers, size, None, [], [], False, False)
    known = _plans.get(signature) or _plan(signature, arrays, computation)
    results = rule.compute(arrays, known[0], computation)
    if arrays is not column:
        results = in_kind(results, column)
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


def _perform_bundled(offers: Sequence[Offer]) -> Jobs:
    """`perform` for trees, with small arrays in bundles. An error may name the wrong leaf."""
    forms = bundles.forms_of(offers[0].leaves)
    layout = bundles.layout_for(forms)
    if not layout.bundles or any(bundles.forms_of(each.leaves) != forms for each in offers[1:]):
        return compute(check(offers))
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
