"""Between a list of one tree a device and one tree of tensors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError, MismatchError
from parallel_device.host.tensors.tensor import ParallelTensor, localized, make_tensor
from parallel_device.rules import agreement, arrays, trees
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.leaves import UnfitLeafError, as_leaf, read_only
from parallel_device.rules.trees import Structure
from parallel_device.runtime.failures import diagnosis

if TYPE_CHECKING:
    from parallel_device.host.device import ParallelDevice

_USE_COLLECT = " To get back whatever each device returns, use collect."


def pack(device: ParallelDevice, values: Any, copy: bool) -> Any:
    """The tree of tensors for the argument of `device.pack`."""
    count = len(device)
    if not isinstance(values, list | tuple | range):
        raise InvalidArgumentError(
            f"values must be a list with one value for each of {count} devices, not a "
            f"{type(values).__name__}. To cut up an array, use split."
        )
    if len(values) != count:
        raise InvalidArgumentError(
            f"values has {len(values)} value(s) for {count} device(s). Give one for each device."
        )
    try:
        return _zip(device, values, "values[i]", copy=copy)
    except DisagreementError as disagreement:
        raise InvalidArgumentError(_explain(device, disagreement, " in pack")) from None


def pack_results(device: ParallelDevice, results: Sequence[Any]) -> Any:
    """The tree of tensors for what a step returned."""
    try:
        if _are_alike_arrays(results):
            return make_tensor(device, list(map(read_only, results)))
        return _zip(device, results, "result", returned=True)
    except DisagreementError as disagreement:
        text = _explain(device, disagreement, " of their results")
        raise MismatchError(text + _USE_COLLECT) from None


def unpack(device: ParallelDevice, tree: Any, *, fetch: bool = True) -> list[Any]:
    """One tree a device. Without `fetch`, remote components stay where they are."""
    leaves, structure = own_tensors(device, tree, "unpack")
    columns = [leaf.components if fetch else leaf._components for leaf in leaves]
    return [trees.unflatten(structure, [c[rank] for c in columns]) for rank in range(len(device))]


def own_tensors(
    device: ParallelDevice, tree: Any, call: str
) -> tuple[list[ParallelTensor], Structure]:
    """Flatten the argument `x` of `call`, whose leaves must be tensors of `device`."""
    leaves, structure = trees.flatten(tree)
    for index, leaf in enumerate(leaves):
        if type(leaf) is not ParallelTensor or leaf.device is not device:
            leaf = leaves[index] = localized(leaf)
            where = f"in {call}, {trees.path('x', structure, index)}"
            if type(leaf) is not ParallelTensor:
                raise InvalidArgumentError(
                    f"{where} is {checks.shown(leaf)}, not a ParallelTensor. "
                    "Pass what execute, split, replicate or pack returned, a variable's .value "
                    "or a future's .result()."
                )
            if leaf.device is not device:
                raise InvalidArgumentError(
                    f"{where} is a tensor of another ParallelDevice, {leaf.device!r}. "
                    f"Call {call} on its own .device."
                )
    return leaves, structure


def tensor_of(device: ParallelDevice, column: Sequence[Any], copy: bool = False) -> ParallelTensor:
    """A tensor of one checked leaf a device."""
    seal = arrays.snapshot if copy else read_only
    first = column[0]
    if type(first) is np.ndarray and all(map(operator.is_, column, repeat(first))):
        return make_tensor(device, [seal(first)] * len(column))  # as a collective leaves it
    if _are_alike_arrays(column):
        return make_tensor(device, list(map(seal, column)))
    parts: Sequence[Any] = agreement.as_arrays(agreement.same_dtype(column))
    return make_tensor(device, [x if type(x) is ParallelTensor else seal(x) for x in parts])


def _are_alike_arrays(values: Sequence[Any]) -> bool:
    """Whether all are plain arrays of one dtype, which need no further check."""
    first = values[0]
    for value in values:
        if type(value) is not np.ndarray or value.dtype != first.dtype:
            return False
    return not first.dtype.hasobject


def _zip(
    device: ParallelDevice,
    values: Sequence[Any],
    name: str,
    *,
    copy: bool = False,
    returned: bool = False,
) -> Any:
    flattened = [trees.flatten(value) for value in values]
    for rank, (leaves, structure) in enumerate(flattened):
        for index, leaf in enumerate(leaves):
            if type(leaf) is np.ndarray and not leaf.dtype.hasobject:
                continue
            try:
                leaves[index] = _component(device, leaf, rank if returned else None)
            except UnfitLeafError as unfit:
                where = trees.path(name.replace("[i]", f"[{rank}]"), structure, index)
                raise InvalidArgumentError(
                    f"on {device._topology.labels[rank]}, {where} {unfit}"
                    + (_USE_COLLECT if returned else "")
                ) from None
    agreement.same_structure(flattened)
    structure = flattened[0][1]
    tensors: list[ParallelTensor] = []
    try:
        for column in zip(*[leaves for leaves, _ in flattened], strict=True):
            tensors.append(tensor_of(device, column, copy))
    except DisagreementError as disagreement:
        disagreement.where = trees.path(name, structure, len(tensors)) if structure else ""
        raise
    except UnfitLeafError as unfit:
        raise InvalidArgumentError(f"{trees.path(name, structure, len(tensors))} {unfit}") from None
    return trees.unflatten(structure, tensors)


def _component(device: ParallelDevice, leaf: Any, returned_by: int | None) -> Any:
    leaf = localized(leaf)
    if type(leaf) is not ParallelTensor:
        return as_leaf(leaf)
    if leaf.device is not device:
        return leaf  # nested
    if returned_by is None:
        raise UnfitLeafError("is already a tensor of this device. Pass one of its components.")
    return leaf.components[returned_by]  # captured


def _explain(device: ParallelDevice, disagreement: DisagreementError, context: str) -> str:
    ranks = range(len(device))
    return diagnosis.explain_disagreement(device._topology, disagreement, context, ranks)
