"""The collectives. Each checks its options, picks its rule, and posts its offer.

`startable` makes of that the blocking function that users call, without the parameter `call`.

All take trees of arrays and Python scalars. `over` picks the group, and `label` is a name on
which the members must agree. NumPy results are read-only, and may be shared between devices. A
torch tensor or a JAX array comes back as one, and objects as copies.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import (
    assertions,
    buffers,
    exchanges,
    movements,
    objects,
    own_reductions,
    reductions,
)
from parallel_device.rules.leaves import Array, local
from parallel_device.rules.mesh import Over
from parallel_device.rules.operators import checked_operator
from parallel_device.rules.rule import Rule, rule_of
from parallel_device.runtime.operation import Operation
from parallel_device.spmd import own_operators
from parallel_device.spmd.group_call import GroupCall
from parallel_device.spmd.operations import startable

Op: TypeAlias = str | Callable[[Any, Any], Any]

_ALL_GATHER_OBJECT = movements.AllGatherObject()
_BARRIER, _NOTHING = assertions.Barrier(), np.zeros(())


@startable
def all_reduce(
    call: GroupCall,
    x: Any,
    op: Op = "sum",
    *,
    weight: float | None = None,
    out: Any = None,
    over: Over = None,
    label: str | None = None,
) -> Operation[Any]:
    """Give every member the "sum", "prod", "min", "max" or "mean" of all members' `x`.

    `op` may also be a ufunc, for each leaf, or a function of two whole values of any kind.
    `weight` weights a mean, and weight 0 drops this device, even its NaNs. `out` is a writable
    tree like `x`, or `x` itself, that receives the result in place of a shared read-only one.

    >>> import parallel_device as pdev
    >>> def mean(rows):
    ...     return pdev.all_reduce(rows.mean(), "mean", weight=len(rows))
    >>> with pdev.ParallelDevice(2) as device:
    ...     device.collect(mean, device.split(np.array([1.0, 2.0, 6.0])))
    [np.float64(3.0), np.float64(3.0)]
    """
    call.join(over, label)
    operator = checked_operator(op)
    if weight is not None:
        weight = _checked_weight(weight, operator.name)
    rule = reductions.ALL_REDUCE.get(operator.name)
    if rule is None:
        if out is not None:
            raise InvalidArgumentError(
                f"out cannot take the result of op={operator.name!r}, which may be anything. "
                "Pass no out, and copy the result."
            )
        return own_operators.post(call, x, operator, own_reductions.AllReduce)
    if weight is None and out is None:
        return call.post(rule, x)
    offer = call.offer(rule, x, out is not None)
    offer.own = weight
    if out is not None:
        buffers.attach(offer, out, rule.op)
    return call.meet(offer)


@startable
def reduce(
    call: GroupCall,
    x: Any,
    op: Op = "sum",
    *,
    root: int = 0,
    over: Over = None,
    label: str | None = None,
) -> Operation[Any]:
    """As `all_reduce`, but only the member `root` gets the total. The others get `None`."""
    root = call.join(over, label).position(root, "root")
    return _post_reduction(call, x, op, reductions.Reduce, own_reductions.Reduce, root)


@startable
def scan(
    call: GroupCall, x: Any, op: Op = "sum", *, over: Over = None, label: str | None = None
) -> Operation[Any]:
    """Give each member the total of its own `x` and that of the members before it.

    >>> import parallel_device as pdev
    >>> with pdev.ParallelDevice(4) as device:
    ...     device.collect(lambda: pdev.scan(pdev.rank() + 1))
    [1, 3, 6, 10]
    """
    call.join(over, label)
    return _post_reduction(call, x, op, reductions.Scan, own_reductions.Scan)


@startable
def reduce_scatter(
    call: GroupCall,
    x: Any,
    op: Op = "sum",
    *,
    axis: int = 0,
    over: Over = None,
    label: str | None = None,
) -> Operation[Any]:
    """Give each member its shard of the total, as `np.array_split` cuts it along `axis`."""
    call.join(over, label)
    rules = reductions.ReduceScatter, own_reductions.ReduceScatter
    return _post_reduction(call, x, op, *rules, checks.integer(axis, "axis"))


@startable
def broadcast(
    call: GroupCall, x: Any, *, root: int = 0, over: Over = None, label: str | None = None
) -> Operation[Any]:
    """Give every member the `x` of the member `root`, with any objects. The others' is ignored."""
    group = call.join(over, label)
    return call.post(rule_of(movements.Broadcast, group.position(root, "root")), x)


@startable
def scatter(
    call: GroupCall,
    x: Any,
    *,
    root: int = 0,
    axis: int = 0,
    over: Over = None,
    label: str | None = None,
) -> Operation[Any]:
    """Give each member its shard of the root's `x`, as `np.array_split` cuts it along `axis`."""
    group = call.join(over, label)
    rule = rule_of(movements.Scatter, group.position(root, "root"), checks.integer(axis, "axis"))
    return call.post(rule, x)


@startable
def all_gather(
    call: GroupCall, x: Any, *, axis: int = 0, over: Over = None, label: str | None = None
) -> Operation[Any]:
    """Give every member the concatenation of all `x`. Lengths may differ; scalars are stacked.

    >>> import parallel_device as pdev
    >>> with pdev.ParallelDevice(3) as device:
    ...     device.collect(lambda: pdev.all_gather(np.full(pdev.rank(), pdev.rank())))[0]
    array([1, 2, 2])
    """
    call.join(over, label)
    return call.post(rule_of(movements.AllGather, checks.integer(axis, "axis")), x)


@startable
def all_gather_object(
    call: GroupCall, x: Any, *, over: Over = None, label: str | None = None
) -> Operation[list[Any]]:
    """Give every member a list with its own copy of each member's `x`, which may be any object.

    >>> import parallel_device as pdev
    >>> with pdev.ParallelDevice(3) as device:
    ...     device.collect(lambda: pdev.all_gather_object(set(range(pdev.rank()))))[0]
    [set(), {0}, {0, 1}]
    """
    call.join(over, label)
    offer = call.offer(_ALL_GATHER_OBJECT, objects.pickled(x, "x"))
    offer.restorers = None  # its result has a leaf for each member
    return call.meet(offer).then(lambda column: [each.load() for each in column])


@startable
def gather(
    call: GroupCall,
    x: Any,
    *,
    root: int = 0,
    axis: int = 0,
    over: Over = None,
    label: str | None = None,
) -> Operation[Any]:
    """As `all_gather`, but only the member `root` gets the result. The others get `None`."""
    group = call.join(over, label)
    rule = rule_of(movements.Gather, checks.integer(axis, "axis"), group.position(root, "root"))
    return call.post(rule, x)


@startable
def all_to_all(
    call: GroupCall,
    x: Any,
    *,
    split_axis: int = 0,
    concat_axis: int = 0,
    counts: Sequence[int] | Array | None = None,
    over: Over = None,
    label: str | None = None,
) -> Operation[Any]:
    """Give member i piece i of every member's `x`, joined along `concat_axis`.

    `x` is cut along `split_axis` into the lengths `counts`, by default as `np.array_split` does.

    >>> import parallel_device as pdev
    >>> with pdev.ParallelDevice(2) as device:
    ...     device.collect(pdev.all_to_all, device.split(np.arange(4)))
    [array([0, 2]), array([1, 3])]
    """
    group = call.join(over, label)
    split = checks.integer(split_axis, "split_axis")
    concat = checks.integer(concat_axis, "concat_axis")
    rule = rule_of(exchanges.AllToAll, split, concat)
    if counts is None:
        return call.post(rule, x)
    offer = call.offer(rule, x)
    offer.own = exchanges.checked_counts(local(counts), group, split, offer.leaves, offer.structure)
    return call.meet(offer)


@startable
def permute(
    call: GroupCall,
    x: Any,
    pairs: Iterable[tuple[int, int]],
    *,
    over: Over = None,
    label: str | None = None,
) -> Operation[Any]:
    """Move `x` along (source, destination) pairs. A member with no source gets zeros like its own.

    >>> import parallel_device as pdev
    >>> with pdev.ParallelDevice(3) as device:
    ...     device.collect(lambda: pdev.permute(10 + pdev.rank(), [(0, 1), (1, 2)]))
    [0, 10, 11]
    """
    group = call.join(over, label)
    return call.post(movements.Permute(movements.checked_pairs(pairs, group)), x)


@startable
def shift(
    call: GroupCall, x: Any, offset: int = 1, *, over: Over = None, label: str | None = None
) -> Operation[Any]:
    """Give each member the `x` of the one `offset` places before it, round the ring.

    >>> import parallel_device as pdev
    >>> with pdev.ParallelDevice(4) as device:
    ...     device.collect(lambda: pdev.shift(pdev.rank()))
    [3, 0, 1, 2]
    """
    call.join(over, label)
    return call.post(rule_of(movements.Shift, checks.integer(offset, "offset")), x)


@startable
def barrier(call: GroupCall, *, over: Over = None, label: str | None = None) -> Operation[None]:
    """Wait until every member has arrived."""
    call.join(over, label)
    return call.post(_BARRIER, _NOTHING)


@startable
def assert_replicated(
    call: GroupCall, x: Any, *, over: Over = None, label: str | None = None
) -> Operation[None]:
    """Raise `MismatchError` unless all `x` agree, naming the first element that differs."""
    call.join(over, label)
    return call.post(assertions.AssertReplicated(), x).then(lambda tree_of_nones: None)


def _post_reduction(
    call: GroupCall,
    x: Any,
    op: Op,
    rule: type[Rule],
    own_rule: type[own_reductions.OwnReduction],
    *options: int,
) -> Operation[Any]:
    operator = checked_operator(op)
    if operator.is_own:
        return own_operators.post(call, x, operator, own_rule, *options)
    return call.post(rule_of(rule, operator.name, *options), x)


def _checked_weight(weight: Any, op: str) -> float:
    if op != "mean":
        raise InvalidArgumentError(f"weight is for op='mean' only, not for op={op!r}")
    weight = local(weight)
    if isinstance(weight, np.ndarray | np.generic) and weight.ndim == 0:
        weight = weight.item()
    return checks.amount(weight, "weight", "one number")
