"""Collectives for two common patterns: stencils, and mixtures of experts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from device_thread import checks
from device_thread.errors import FailedPreconditionError, InvalidArgumentError
from parallel_device.rules import arrays, neighbours, trees
from parallel_device.rules.leaves import local
from parallel_device.rules.mesh import Over
from parallel_device.spmd.group_call import GroupCall


def halo(
    x: Any,
    width: int = 1,
    *,
    axis: int = 0,
    periodic: bool = False,
    over: Over = None,
    label: str | None = None,
) -> Any:
    """Attach to this member's shard the `width` rows on either side of it in the whole array.

    They come from further away where a neighbour is thin or empty. Past the ends of the whole
    array they are zeros, or with `periodic` the rows at its other end.

    >>> import parallel_device as pdev
    >>> with pdev.ParallelDevice(2) as device:
    ...     device.collect(pdev.halo, device.split(np.array([1, 2, 3, 4])))
    [array([0, 1, 2, 3]), array([2, 3, 4, 0])]
    """
    with GroupCall("halo", over=over, label=label) as call:
        if not isinstance(periodic, bool | np.bool_):
            raise InvalidArgumentError(
                f"periodic must be True or False, not {checks.shown(periodic)}"
            )
        width = checks.integer(width, "width", least=0)
        return call.run(neighbours.Halo(width, checks.integer(axis, "axis"), bool(periodic)), x)


def route(
    x: Any, to: Any, *, over: Over = None, label: str | None = None
) -> tuple[Any, Callable[[Any], Any]]:
    """Send row i of `x` to the member `to[i]`, and return `(rows, back)`.

    `rows` are those sent here, by sender and then in their order. `back(y)`, a collective too,
    takes one result for each of them, and returns the results for this member's `x`, in order.

    >>> import parallel_device as pdev
    >>> def negate_the_odd(x):
    ...     rows, back = pdev.route(x, x % 2)
    ...     return back(-rows if pdev.rank() == 1 else rows)
    >>> with pdev.ParallelDevice(2) as device:
    ...     device.collect(negate_the_odd, device.split(np.arange(6)))
    [array([ 0, -1,  2]), array([-3,  4, -5])]
    """
    with GroupCall("route", over=over, label=label) as call:
        destinations = neighbours.checked_destinations(local(to), call.group)
        order = np.argsort(destinations, kind="stable")
        offer = call.offer(neighbours.Route(0, 0), x)
        neighbours.require_rows(offer.leaves, offer.structure, len(order), "`to` has that many")
        offer.leaves = [leaf[order] for leaf in offer.leaves]
        offer.own = np.bincount(destinations, minlength=call.group.size).tolist()
        rows = call.meet(offer)
    member, received = call.member, offer.reply
    number = member.routes[call.group.key] = member.routes.get(call.group.key, 0) + 1

    def back(x: Any) -> Any:
        with GroupCall("route's back", over=over, label=label) as call:
            if call.member is not member:
                raise FailedPreconditionError(
                    "route's back works only on the device and in the step that called route"
                )
            offer = call.offer(neighbours.RouteBack(0, 0, number), x)
            neighbours.require_rows(
                offer.leaves, offer.structure, sum(received), "route gave that many"
            )
            offer.own = received
            leaves, structure = trees.flatten(call.meet(offer))
        undo = np.argsort(order)
        return trees.unflatten(structure, [_frozen(leaf[undo]) for leaf in leaves])

    return rows, back


def _frozen(leaf: Any) -> Any:
    """An interceptor's stand-in for an array has no flags to set."""
    return arrays.freeze(leaf) if isinstance(leaf, np.ndarray) else leaf
