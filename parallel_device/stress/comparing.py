"""Comparing what two runs returned, as trees. NaN equals NaN."""

import contextlib
import copy
import dataclasses
import inspect
import pickle
from collections.abc import Mapping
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


@dataclasses.dataclass(frozen=True)
class _Outline:
    """The containers of the tree `name`, and the name of each leaf's type by its path."""

    name: str
    structure: trees.Structure
    kinds: dict[str, str]

    def describe(self, where: str, part: trees.Structure) -> str:
        """What it has at `where`, whose structure is `part`."""
        if part is None or part.is_leaf():
            return f"of type {self.kinds[where]}"
        if part.type is type(None):
            return "None"
        assert part.type is not None
        kind, entries = part.type.__name__.replace("_EnumDict", "dict"), part.entries()
        if issubclass(part.type, Mapping) or kind == "dict":
            return f"a {kind} with the keys {checks.shown(entries)}"
        return f"a {kind} of length {len(entries)}"


def snapshot(value: Any, name: str = "result", depth: int = 0) -> Snapshot:
    """Take a result apart, down to arrays, scalars and objects that can compare themselves."""
    leaves, structure = trees.flatten(value)
    places = dict(zip(trees.paths(name, structure), leaves, strict=True))
    kinds = {where: type(leaf).__qualname__ for where, leaf in places.items()}
    found: Snapshot = {
        f"the outline of {name}" if depth else "its outline": _Outline(name, structure, kinds)
    }
    for where, leaf in places.items():
        if type(leaf) is ParallelTensor:
            found[where] = _Components(tuple(map(_plain, leaf._arrays())))
        elif isinstance(leaf, np.ma.MaskedArray):
            found |= snapshot(
                {"mask": np.ma.getmaskarray(leaf), "data": leaf.filled()}, where, depth + 1
            )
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
        if isinstance(a.get(where), _Outline) and where in b:
            found = _outline_difference(a[where], b[where])
        elif where in a and where in b:
            found = _leaf_difference(where, a[where], b[where], close)
        else:  # the leaves were taken apart in different ways
            x, y = ("present", "absent") if where in a else ("absent", "present")
            found = _kind_difference(a, b) or (where, x, y)
        if found:
            return found
    return None


def _outline_difference(a: _Outline, b: _Outline) -> tuple[str, str, str] | None:
    if a.structure == b.structure:
        return None
    where, (x, y) = trees.first_difference(a.name, [a.structure, b.structure])
    return where, a.describe(where, x), b.describe(where, y)


def _kind_difference(a: Snapshot, b: Snapshot) -> tuple[str, str, str] | None:
    for key, outline in a.items():
        if isinstance(outline, _Outline) and key in b:
            for where, kind in outline.kinds.items():
                if (other := b[key].kinds.get(where, kind)) != kind:
                    return where, f"of type {kind}", f"of type {other}"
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
