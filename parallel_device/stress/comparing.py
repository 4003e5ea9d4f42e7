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
from parallel_device.rules.leaves import SIMPLE, UnfitLeafError, as_leaf, describe

Difference: TypeAlias = tuple[str, str, str]
"""A place in two results, and what each has there."""

_HERE = "<leaf>"
_MAX_DEPTH = 8  # of objects inside objects


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A result taken apart. Later changes to the result do not reach it."""

    structure: trees.Structure
    leaves: list[Any]


@dataclasses.dataclass(frozen=True)
class _Components:
    """A tensor's arrays."""

    parts: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _Opened:
    """A leaf of the type `kind` for which its `content` stands. `spelling` gives that a name."""

    kind: str
    content: Snapshot
    spelling: str = "{}"


def snapshot(value: Any, depth: int = 0) -> Snapshot:
    """Take a result apart, down to arrays, scalars and objects that can compare themselves."""
    leaves, structure = trees.flatten(value)
    return Snapshot(structure, [x if type(x) in SIMPLE else _kept(x, depth) for x in leaves])


def _kept(leaf: Any, depth: int) -> Any:
    kind, is_deep = type(leaf).__qualname__, depth >= _MAX_DEPTH
    if type(leaf) is ParallelTensor:
        return _plain(leaf)
    if isinstance(leaf, np.ma.MaskedArray):
        parts = {"mask": np.ma.getmaskarray(leaf), "data": leaf.filled()}
        return _Opened(kind, snapshot(parts, depth))
    if isinstance(leaf, np.ndarray):
        if leaf.dtype != object or is_deep:
            return leaf.copy()
        return _Opened(f"{kind} of objects", snapshot(leaf.tolist(), depth + 1))
    if foreign.library_of(leaf):
        try:
            return as_leaf(getattr(leaf, "data", leaf)).copy()  # without its gradient
        except UnfitLeafError:  # there are no numbers to compare
            return _Opened(kind, snapshot(None))
    if _is_record(leaf) or not _has_equality(leaf):
        # It has no `==`, or one that arrays would confuse, so its fields stand for it.
        fields = None if is_deep or callable(leaf) else _fields(leaf)
        return _Opened(kind, snapshot(fields, depth + 1), "vars({})")
    with contextlib.suppress(Exception):  # not everything can be copied
        return copy.copy(leaf)
    return leaf


def difference(
    a: Snapshot, b: Snapshot, name: str = "result", *, close: bool = False
) -> Difference | None:
    """The first place where two results differ.

    `close` is for different numbers of devices: floats may differ by rounding, and a tensor
    stands for its one value if it is replicated, and else for its concatenation.
    """
    if a.structure != b.structure:
        where, (x, y) = trees.first_difference(name, [a.structure, b.structure])
        return where, _describe_part(a, name, where, x), _describe_part(b, name, where, y)
    for index, (x, y) in enumerate(zip(a.leaves, b.leaves, strict=True)):
        if type(x) is type(y) and type(x) in SIMPLE and x == y:
            continue
        # Spelling a place takes time, so that is left until one is known to differ.
        if found := _leaf_difference(_HERE, x, y, close):
            where = trees.path(name, a.structure, index)
            return found[0].replace(_HERE, where, 1), found[1], found[2]
    return None


def _describe_part(whole: Snapshot, name: str, where: str, part: trees.Structure) -> str:
    """What a result has at `where`, whose structure is `part`."""
    if part is None or part.type is None:
        return _of_type(whole.leaves[trees.paths(name, whole.structure).index(where)])
    if part.type is type(None):
        return "None"
    kind = part.type.__name__.replace("_EnumDict", "dict")
    if issubclass(part.type, Mapping) or kind == "dict":
        return f"a {kind} with the keys {checks.shown(part.entries())}"
    return f"a {kind} of length {part.num_children}"


def _of_type(leaf: Any) -> str:
    kind = ParallelTensor if isinstance(leaf, _Components) else type(leaf)
    return f"of type {leaf.kind if isinstance(leaf, _Opened) else kind.__qualname__}"


def _leaf_difference(where: str, a: Any, b: Any, close: bool) -> Difference | None:
    if isinstance(a, _Components | _Opened) or isinstance(b, _Components | _Opened):
        if _of_type(a) != _of_type(b) or type(a) is not type(b):
            return where, _of_type(a), _of_type(b)
        if isinstance(a, _Opened):
            return difference(a.content, b.content, a.spelling.format(where), close=close)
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


def _tensor_difference(where: str, whole: Any, parts: tuple[Any, ...]) -> Difference | None:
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
