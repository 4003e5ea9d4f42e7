"""The backward rule of each differentiable collective.

These collectives are linear, so the rule is the transpose, and needs no forward values. Rules are
written with collectives and `autograd.numpy`, which makes them differentiable in their turn.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import autograd.numpy as anp
import numpy as np

from parallel_device.autodiff.tape import add_rows
from parallel_device.rules import arrays, exchanges
from parallel_device.rules.exchanges import AllToAll
from parallel_device.rules.leaves import Leaf
from parallel_device.rules.mesh import Over
from parallel_device.rules.movements import AllGather, Permute, Shift
from parallel_device.rules.reductions import ALL_REDUCE, ReduceScatter
from parallel_device.rules.rule import Rule
from parallel_device.runtime.failures.stacks import Site
from parallel_device.spmd.group_call import GroupCall

SUM = ALL_REDUCE["sum"]


@dataclasses.dataclass(frozen=True, slots=True)
class Forward:
    """What one member remembers of a forward call."""

    name: str
    label: str  # tells it from the group's other calls, and is the same on every member
    site: Site | None
    over: Over
    position: int
    size: int
    rule: Any
    own: Any
    inputs: Sequence[Leaf]  # zeros like them

    def run(self, rule: Rule, x: Any, own: Any = None) -> Any:
        """Make a backward collective, which meets only those of the same forward call."""
        with GroupCall(f"backward of {self.name}") as call:
            call.site = self.site
            call.join(self.over, self.label)
            offer = call.offer(rule, x)
            offer.own = own
            return call.wait(call.meet(offer))


Backward: TypeAlias = Callable[[Forward, list[Leaf]], Sequence[Leaf]]


def _leaf_by_leaf(rule: Callable[[Forward, Leaf, Leaf], Leaf]) -> Backward:
    """For rules that cut by lengths, which differ from leaf to leaf."""
    return lambda call, gs: [rule(call, x, g) for x, g in zip(call.inputs, gs, strict=True)]


def _share(call: Forward, totals: list[Leaf]) -> Sequence[Leaf]:
    """Scale by the part that this member had in a reduction."""
    if call.rule.op == "sum":
        return totals
    if call.own is None:
        return [total / call.size for total in totals]
    weights = call.run(AllGather(0), call.own)
    weights = weights / weights.max()  # so that their sum cannot overflow
    part = float(weights[call.position] / weights.sum())
    return [total * part for total in totals] if part else call.inputs


def _all_reduce(call: Forward, gs: list[Leaf]) -> Sequence[Leaf]:
    return _share(call, call.run(SUM, gs))


def _reduce_scatter(call: Forward, gs: list[Leaf]) -> Sequence[Leaf]:
    return _share(call, call.run(AllGather(call.rule.axis), gs))


def _broadcast(call: Forward, gs: list[Leaf]) -> Sequence[Leaf]:
    totals = call.run(SUM, gs)  # not `reduce`, which has no rule for a second derivative
    return totals if call.position == call.rule.root else call.inputs


def _shift(call: Forward, gs: list[Leaf]) -> Any:
    return call.run(Shift(-call.rule.offset), gs)


def _permute(call: Forward, gs: list[Leaf]) -> Any:
    returned = call.run(Permute(tuple(sorted(pair[::-1] for pair in call.rule.pairs))), gs)
    return returned if call.position in dict(call.rule.pairs) else call.inputs


def _all_gather(call: Forward, x: Leaf, g: Leaf) -> Leaf:
    if not np.ndim(x):
        return call.run(ReduceScatter("sum", 0), g)[0]
    axis = call.rule.axis % x.ndim
    lengths = call.run(AllGather(0), x.shape[axis]).tolist()
    if lengths == list(arrays.even_counts(sum(lengths), call.size)):
        return call.run(ReduceScatter("sum", axis), g)
    start = sum(lengths[: call.position])
    return call.run(SUM, g)[(slice(None),) * axis + (slice(start, start + x.shape[axis]),)]


def _all_to_all(call: Forward, x: Leaf, g: Leaf) -> Leaf:
    split, concat = call.rule.split_axis % x.ndim, call.rule.concat_axis % x.ndim
    if split == concat:
        sent = call.own or exchanges.even(x.shape[split], call.size)
        received = call.run(AllToAll(0, 0), np.array(exchanges.as_lengths(sent, call.size)))
    else:
        received = call.run(AllGather(0), x.shape[concat])
    return call.run(AllToAll(concat, split), g, exchanges.as_counts(received.tolist()))


def _halo(call: Forward, x: Leaf, g: Leaf) -> Leaf:
    """Add each row of every member's two edges to the row of the whole array that it copied."""
    width, axis = call.rule.width, call.rule.axis % x.ndim
    length = x.shape[axis]
    g = anp.swapaxes(g, 0, axis)
    edges = anp.concatenate([g[:width], g[width + length :]])
    lengths, edges = call.run(AllGather(0), (length, edges))
    ends = np.cumsum(lengths)
    starts = ends - lengths
    copied = (np.stack([starts - width, ends], axis=1)[..., None] + np.arange(width)).ravel()
    if call.rule.periodic:
        copied %= ends[-1]
    places = copied - starts[call.position]
    mine = np.flatnonzero((places >= 0) & (places < length))
    total = g[width : width + length] + add_rows(edges[mine], places[mine], length)
    return anp.swapaxes(total, 0, axis)


_TABLE: dict[tuple[str, str | None], Backward] = {
    ("all_reduce", "sum"): _all_reduce,
    ("all_reduce", "mean"): _all_reduce,
    ("reduce_scatter", "sum"): _reduce_scatter,
    ("reduce_scatter", "mean"): _reduce_scatter,
    ("broadcast", None): _broadcast,
    ("shift", None): _shift,
    ("permute", None): _permute,
    ("all_gather", None): _leaf_by_leaf(_all_gather),
    ("all_to_all", None): _leaf_by_leaf(_all_to_all),
    ("route", None): _leaf_by_leaf(_all_to_all),
    ("route's back", None): _leaf_by_leaf(_all_to_all),
    ("halo", None): _leaf_by_leaf(_halo),
}


def backward_of(rule: Rule) -> Backward | None:
    """The backward rule of a collective, if it has one."""
    return _TABLE.get((rule.name, getattr(rule, "op", None)))
