"""Cutting host arrays up over devices, and joining them again."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.host.core import Core
from parallel_device.host.tensors import packing
from parallel_device.host.tensors.tensor import ParallelTensor, localized, make_tensor
from parallel_device.rules import agreement, arrays, movements, trees
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.leaves import Array, UnfitLeafError, as_leaf, read_only
from parallel_device.rules.mesh import Group, Over
from parallel_device.rules.phantom import Phantom
from parallel_device.runtime.failures import diagnosis


def split(core: Core, x: Any, axis: int, over: Over, copy: bool) -> Any:
    """Give each device its shard of every leaf, by its place in its group."""
    axis = checks.integer(axis, "axis")
    groups = core.topology.mesh.partition(over)

    def split_leaf(leaf: Any) -> ParallelTensor:
        if type(leaf) is ParallelTensor and leaf._core is core:
            wholes = [_borrow(component, copy) for component in leaf.components]
        else:
            wholes = [_borrow(leaf, copy)] * len(groups)
        pieces = []
        for rank, (whole, group) in enumerate(zip(wholes, groups, strict=True)):
            along = agreement.axis_of(whole, axis)
            bounds = arrays.shard_bounds(whole.shape[along], group.size, group.positions[rank])
            pieces.append(arrays.take(whole, along, *bounds))
        return make_tensor(core, pieces)

    return map_leaves(split_leaf, *trees.flatten_arrays(x), "split")


def replicate(core: Core, x: Any, copy: bool) -> Any:
    """Give each device the whole of every leaf."""

    def replicate_leaf(leaf: Any) -> ParallelTensor:
        if type(leaf) is ParallelTensor and leaf._core is core:
            raise UnfitLeafError("is already a tensor of this device. Use it as it is.")
        return make_tensor(core, [_borrow(leaf, copy)] * core.topology.size)

    return map_leaves(replicate_leaf, *trees.flatten(x), "replicate")


def concatenate(core: Core, x: Any, axis: int, over: Over) -> Any:
    """Join every leaf's components within each group."""
    axis = checks.integer(axis, "axis")
    mesh = core.topology.mesh
    groups = mesh.partition(over)

    def join(tensor: ParallelTensor, group: Group) -> Any:
        components = tensor.components
        column = [as_leaf(components[rank]) for rank in group.ranks]
        try:
            if type(column[0]) is Phantom:
                return arrays.join(*movements.joinable(column, axis), [])
            # Left to itself, NumPy would change the byte order and the padding of records.
            return np.concatenate(*movements.joinable(column, axis), dtype=tensor.dtype)
        except DisagreementError as disagreement:
            text = diagnosis.explain_disagreement(core.topology, disagreement, "", group.ranks)
            raise UnfitLeafError(f"cannot be joined, because {text}") from None

    def concatenate_leaf(tensor: ParallelTensor) -> Any:
        if mesh.is_covered_by(over):
            return join(tensor, groups[0])
        joined = {group: arrays.freeze(join(tensor, group)) for group in dict.fromkeys(groups)}
        return make_tensor(core, [joined[group] for group in groups])

    tensors, structure = packing.own_tensors(core, x, "concatenate")
    return map_leaves(concatenate_leaf, tensors, structure, "concatenate")


def _borrow(value: Any, copy: bool) -> Array:
    (array,) = agreement.as_arrays(agreement.same_dtype([as_leaf(value)]))
    borrowed: Array = arrays.snapshot(array) if copy else read_only(array)
    return borrowed


def map_leaves(
    fn: Callable[[Any], Any], leaves: Sequence[Any], structure: trees.Structure, call: str
) -> Any:
    """The tree of `fn` of each leaf. A refusal names the leaf of `x`, the argument of `call`."""
    results: list[Any] = []
    try:
        for leaf in leaves:
            results.append(fn(localized(leaf)))
    except UnfitLeafError as unfit:
        where = trees.path("x", structure, len(results))
        raise InvalidArgumentError(f"in {call}, {where} {unfit}") from None
    return trees.unflatten(structure, results)
