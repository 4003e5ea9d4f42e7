"""Comparing what two runs returned, as trees. NaN equals NaN."""

import contextlib
import copy
import dataclasses
import inspect
import pickle
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from device_thread import checks
from parallel_device.host.tensors.tensor import ParallelTensor
from parallel_device.rules import foreign, trees
from parallel_device.rules.assertions import differences
from parallel_device.rules.leaves import UnfitLeafError, as_leaf, describe

Snapshot: TypeAlias = dict[str, Any]
"""A result taken apart, by path. Later changes to the result do not reach it."""

_MAX_DEPTH = 8  # of objects inside objects


@dataclasses.dataclass(frozen=True)
class _Components:
    """A tensor's arrays."""

    parts: tuple[Any, ...]


def snapshot(value: Any, name: str = "result", depth: int = 0) -> Snapshot:
    """Take a result apart, down to arrays, scalars and objects that can compare themselves."""
    leaves, structure = trees.flatten(value)
    found: Snapshot = {}
    if structure is not None:
        found[f"the structure of {name}"] = structure
    for where, leaf in zip(trees.paths(name, structure), leaves, strict=True):
        if type(leaf) is ParallelTensor:
            found[where] = _Components(tuple(map(_plain, leaf._arrays())))
        elif isinstance(leaf, np.ma.MaskedArray):
            found |= snapshot({"mask": np.ma.getmaskarray(leaf), "data": leaf.filled()}, where)
        elif isinstance(leaf, np.ndarray) and leaf.dtype == object and depth < _MAX_DEPTH:
            found |= snapshot(leaf.tolist(), where, depth + 1)
        elif isinstance(leaf, np.ndarray):
            found[where] = leaf.copy()
        elif foreign.library_of(leaf):
            with contextlib.suppress(UnfitLeafError):  # then there are no numbers to compare
                found[where] = as_leaf(getattr(leaf, "data", leaf)).copy()  # without its gradient
        elif _is_record(leaf) or not _has_equality(leaf):
            # It has no `==`, or one that arrays would confuse, so its fields stand for it.
            found[f"the type of {where}"] = type(leaf).__qualname__
            if depth < _MAX_DEPTH and not callable(leaf):
                found |= snapshot(_fields(leaf), f"vars({where})", depth + 1)
        else:
            found[where] = leaf
            with contextlib.suppress(Exception):  # not everything can be copied
                found[where] = copy.copy(leaf)
    return found


def difference(a: Snapshot, b: Snapshot, *, close: bool = False) -> tuple[str, str, str] | None:
    """The first place where two results differ, and each one's value there.

    `close` is for different numbers of devices: floats may differ by rounding, and a tensor
    stands for its one value if it is replicated, and else for its concatenation.
    """
    for where in {**a, **b}:
        if where not in a or where not in b:
            return (where, "present", "absent") if where in a else (where, "absent", "present")
        if found := _leaf_difference(where, a[where], b[where], close):
            return found
    return None


def _leaf_difference(where: str, a: Any, b: Any, close: bool) -> tuple[str, str, str] | None:
    if isinstance(a, _Components) and isinstance(b, _Components):
        if close:
            return _tensor_difference(where, a.parts[0], b.parts)
        pairs = enumerate(zip(a.parts, b.parts, strict=False))
        found = (_leaf_difference(f"{where}.components[{i}]", x, y, False) for i, (x, y) in pairs)
        return next(filter(None, found), None)
    numeric = (np.ndarray, np.generic, float, complex)
    if not (isinstance(a, numeric) or isinstance(b, numeric)):
        return None if _are_alike(a, b) else (where, checks.shown(a), checks.shown(b))
    x, y = np.asarray(a), np.asarray(b)
    if x.shape != y.shape or (x.dtype != y.dtype and not (close and _are_numbers(x, y))):
        return where, describe(x), describe(y)
    differs = _far_apart(x, y) if close and _are_numbers(x, y) else differences(x, y)
    if not differs.any():
        return None
    index = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
    return f"{where}{list(index) or ''}", str(x[index]), str(y[index])


def _are_alike(a: Any, b: Any) -> bool:
    """By `==`, or by content where NaN or an array confuses that. If neither can tell, they are."""
    alike = True
    with contextlib.suppress(Exception):
        if alike := bool(np.all(a == b)):
            return True
    with contextlib.suppress(Exception):
        return pickle.dumps(a) == pickle.dumps(b)
    return alike


def _tensor_difference(
    where: str, whole: Any, parts: tuple[Any, ...]
) -> tuple[str, str, str] | None:
    """How the components on several devices differ from the one component on one."""
    for axis in range(whole.ndim):
        others = {part.shape[:axis] + part.shape[axis + 1 :] for part in parts}
        if len(others) == 1 and all(part.ndim == whole.ndim for part in parts):
            joined = np.concatenate(parts, axis)
            if joined.shape == whole.shape:
                return _leaf_difference(where, whole, joined, True)
    named = ((f"{where}.components[{rank}]", part) for rank, part in enumerate(parts))
    return next(filter(None, (_leaf_difference(n, whole, part, True) for n, part in named)), None)


def _are_numbers(x: Any, y: Any) -> bool:
    kinds = {foreign.kind_of(x.dtype), foreign.kind_of(y.dtype)}
    return kinds <= set("iufc") and not kinds <= set("iu")


def _far_apart(x: Any, y: Any) -> Any:
    """Where floats differ in the first half of their digits, counted from the largest of them."""
    epsilons = [
        float(np.spacing(np.ones((), a.real.dtype)))
        for a in (x, y)
        if foreign.kind_of(a.dtype) in "fc"
    ]
    x, y = (a.astype(np.float32) if foreign.is_small_float(a.dtype) else a for a in (x, y))
    tolerance = max(epsilons, default=0.0) ** 0.5
    scale = float(np.abs(x[np.isfinite(x)]).max(initial=0))
    # The floor lets a sum that cancels to nearly zero pass.
    return ~np.isclose(x, y, rtol=0, atol=tolerance * max(scale, tolerance**0.5), equal_nan=True)


def _plain(component: Any) -> Any:
    if type(component) is ParallelTensor:
        return _Components(tuple(map(_plain, component._arrays())))
    return copy.copy(component)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)


def _has_equality(value: Any) -> bool:
    return any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])


def _fields(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
    slots = inspect.getmembers_static(type(value), inspect.ismemberdescriptor)
    fields = {name: getattr(value, name, None) for name, _ in slots}
    fields |= getattr(value, "__dict__", {})
    return {name: field for name, field in fields.items() if not name.startswith("_")}
