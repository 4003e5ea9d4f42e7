"""Posting a reduction whose operator is the user's own code."""

import contextvars
from typing import Any

from parallel_device.rules.objects import pickled
from parallel_device.rules.operators import Operator
from parallel_device.rules.own_reductions import OwnReduction
from parallel_device.runtime.call import current_member
from parallel_device.runtime.failures import outcomes
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Restriction
from parallel_device.spmd.group_call import GroupCall

_INSIDE = Restriction("an operator", any_device=True, for_all=True)


def post(
    call: GroupCall, x: Any, operator: Operator, kind: type[OwnReduction], *options: int
) -> Operation[Any]:
    """As `call.post`. Whichever member computes the total calls the operator."""
    rule = kind(operator.name, operator.code or operator.name, *options)
    offer = call.offer(rule, pickled(x, "x") if operator.folds_whole else x)
    context = contextvars.copy_context()  # or the precision of a `Decimal`, say, would be lost
    offer.function = lambda a, b: context.run(_apply, rule.name, operator, a, b)
    return call.meet(offer)


def _apply(call: str, operator: Operator, a: Any, b: Any) -> Any:
    member = current_member(call)
    before, member.restriction = member.restriction, _INSIDE
    try:
        return operator.function(a, b)
    except Exception as error:
        outcomes.add_note(error, f"Raised in the operator of {call}, {operator.name}")
        raise
    finally:
        member.restriction = before
