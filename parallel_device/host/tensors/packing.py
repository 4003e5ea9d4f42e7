"""Between a list of one tree a device and one tree of tensors."""

import operator
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError, MismatchError
from parallel_device.host.core import Core
from parallel_device.host.tensors.tensor import ParallelTensor, localized, make_tensor
from parallel_device.rules import agreement, arrays, foreign, text, trees
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.foreign import Library
from parallel_device.rules.leaves import SCALARS, Array, UnfitLeafError, as_leaf, read_only
from parallel_device.rules.trees import Structure
from parallel_device.runtime.failures import diagnosis

_USE_COLLECT = " To get back whatever each device returns, use collect."


def pack(core: Core, values: Any, copy: bool) -> Any:
    """The tree of tensors for the argument of `device.pack`."""
    count = core.topology.size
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
        return _zip(core, values, "values[i]", copy=copy)
    except DisagreementError as disagreement:
        raise InvalidArgumentError(_explain(core, disagreement, " in pack")) from None


def pack_results(core: Core, results: Sequence[Any]) -> Any:
    """The tree of tensors for what a step returned."""
    if all(map(operator.is_, results, repeat(None))):
        return None  # a tree without leaves
    try:
        if _are_alike_arrays(results):
            return make_tensor(core, list(map(read_only, results)))
        return _zip(core, results, "result", returned=True)
    except DisagreementError as disagreement:
        explanation = _explain(core, disagreement, " of their results")
        raise MismatchError(explanation + _USE_COLLECT) from None


def unpack(core: Core, tree: Any, *, fetch: bool = True) -> list[Any]:
    """One tree a device. Without `fetch`, remote components stay where they are."""
    leaves, structure = own_tensors(core, tree, "unpack")
    columns = [leaf.components if fetch else leaf._arguments() for leaf in leaves]
    ranks = range(core.topology.size)
    return [trees.unflatten(structure, [c[rank] for c in columns]) for rank in ranks]


def own_tensors(core: Core, tree: Any, call: str) -> tuple[list[ParallelTensor], Structure]:
    """Flatten the argument `x` of `call`, whose leaves must be tensors of `core`."""
    leaves, structure = trees.flatten_arrays(tree)
    for index, leaf in enumerate(leaves):
        if type(leaf) is not ParallelTensor or leaf._core is not core:
            try:
                leaves[index] = _own_tensor(core, localized(leaf), call)
            except UnfitLeafError as unfit:
                where = trees.path("x", structure, index)
                raise InvalidArgumentError(f"in {call}, {where} {unfit}") from None
    return leaves, structure


def _own_tensor(core: Core, leaf: Any, call: str) -> ParallelTensor:
    if type(leaf) is not ParallelTensor:
        raise UnfitLeafError(
            f"is {checks.shown(leaf)}, not a ParallelTensor. "
            "Pass what execute, split, replicate or pack returned, a variable's .value "
            "or a future's .result()."
        )
    if leaf._core is not core:
        raise UnfitLeafError(
            f"is a tensor of another ParallelDevice, {leaf.device!r}. "
            f"Call {call} on its own .device."
        )
    return leaf


def tensor_of(core: Core, column: Sequence[Any], copy: bool = False) -> ParallelTensor:
    """A tensor of one checked leaf a device."""
    seal = arrays.snapshot if copy else read_only
    first = column[0]
    if type(first) is np.ndarray and all(map(operator.is_, column, repeat(first))):
        return make_tensor(core, [seal(first)] * len(column))  # as a collective leaves it
    if _are_alike_arrays(column):
        return make_tensor(core, list(map(seal, column)))
    if (library := _common_library(column)) is not None:
        column = list(map(as_leaf, column))
    if text.differ_in_width(column):
        column = core.storage.fetch(tuple(column))  # to be widened
    parts: Sequence[Any] = agreement.as_arrays(agreement.same_dtype(column))
    held = [x if type(x) is ParallelTensor else borrowed(x, library, copy) for x in parts]
    return make_tensor(core, held, library)


def borrowed(array: Array, library: Library | None, copy: bool) -> Any:
    """What a tensor holds of one of the user's arrays, which is a view of one of `library`."""
    if copy:
        return arrays.snapshot(array)
    return array if library is not None and library.is_mutable else read_only(array)


def _common_library(column: Sequence[Any]) -> Library | None:
    # What stands for a remote array knows whose that is.
    found = [foreign.library_of(leaf) or getattr(leaf, "library", None) for leaf in column]
    distinct = {each for each, leaf in zip(found, column, strict=True) if type(leaf) not in SCALARS}
    if len(distinct) > 1:
        sides = ["NumPy array" if library is None else library.noun for library in found]
        raise DisagreementError("kind of array", sides, "Convert them to one kind.")
    return distinct.pop() if distinct else None


def _are_alike_arrays(values: Sequence[Any]) -> bool:
    """Whether all are plain arrays of one dtype, which need no further check."""
    first = values[0]
    for value in values:
        if type(value) is not np.ndarray or value.dtype != first.dtype:
            return False
    return not first.dtype.hasobject


def _zip(
    core: Core,
    values: Sequence[Any],
    name: str,
    *,
    copy: bool = False,
    returned: bool = False,
) -> Any:
    flattened = [trees.flatten(value, name) for value in values]
    for rank, (leaves, structure) in enumerate(flattened):
        for index, leaf in enumerate(leaves):
            if type(leaf) is np.ndarray and not leaf.dtype.hasobject:
                continue
            try:
                leaves[index] = _component(core, leaf, rank if returned else None)
            except UnfitLeafError as unfit:
                where = trees.path(name.replace("[i]", f"[{rank}]"), structure, index)
                raise InvalidArgumentError(
                    f"on {core.topology.labels[rank]}, {where} {unfit}"
                    + (_USE_COLLECT if returned else "")
                ) from None
    agreement.same_structure(flattened, name)
    structure = flattened[0][1]
    tensors: list[ParallelTensor] = []
    try:
        for column in zip(*[leaves for leaves, _ in flattened], strict=True):
            tensors.append(tensor_of(core, column, copy))
    except DisagreementError as disagreement:
        disagreement.where = trees.path(name, structure, len(tensors)) if structure else ""
        raise
    except UnfitLeafError as unfit:
        raise InvalidArgumentError(f"{trees.path(name, structure, len(tensors))} {unfit}") from None
    return trees.unflatten(structure, tensors)


def _component(core: Core, leaf: Any, returned_by: int | None) -> Any:
    leaf = localized(leaf)
    if type(leaf) is not ParallelTensor:
        plain = as_leaf(leaf)
        return leaf if plain is leaf or foreign.library_of(leaf) else plain
    if leaf._core is not core:
        return leaf  # nested
    if returned_by is None:
        raise UnfitLeafError("is already a tensor of this device. Pass one of its components.")
    return leaf.components[returned_by]  # captured


def _explain(core: Core, disagreement: DisagreementError, context: str) -> str:
    ranks = range(core.topology.size)
    return diagnosis.explain_disagreement(core.topology, disagreement, context, ranks)
