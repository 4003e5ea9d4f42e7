"""A state's containers and plain values, in a form that JSON can hold."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import optree

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.host.tensors.layout import Layout, Replicated, Split
from parallel_device.rules.containers import NAMESPACE
from parallel_device.rules.leaves import SCALARS

_SHOWN_KEYS = 30


@dataclass(frozen=True)
class Slot:
    """The place of a tensor or an array, by its number."""

    index: int


@dataclass(frozen=True)
class Branch:
    """A container. Named tuples and registered classes are tuples whose keys are their fields."""

    kind: str  # "dict", "list" or "tuple"
    children: dict[Any, Node]


Node: TypeAlias = Slot | Branch | bool | int | float | complex | str | bytes | None


def take_apart(tree: Any, where: str, store: Callable[[Any, str], Node]) -> Node:
    """The outline of `tree`. `store` gets each leaf that is no plain value, and its name."""
    if tree is None or type(tree) in SCALARS:
        value: Node = tree
        return value
    branch = _branch(tree)
    if branch is None:
        return store(tree, where)
    for key in branch.children:
        if not _is_plain_key(key):
            raise InvalidArgumentError(
                f"in save, {where} has the key {checks.shown(key)}, of type {type(key).__name__}. "
                "Use Python's own strings and numbers, or tuples of them."
            )
    children = branch.children.items()
    return Branch(
        branch.kind, {k: take_apart(x, _below(where, branch, k), store) for k, x in children}
    )


def put_together(node: Node, leaves: Mapping[int, Any], like: Any, where: str = "like") -> Any:
    """The tree that `node` outlines, in the containers of `like` as deep as that has any."""
    models = _matched(node, like, where)
    if not isinstance(node, Branch):
        return leaves[node.index] if isinstance(node, Slot) else node
    children = {
        key: put_together(child, leaves, models and models[key], _below(where, node, key))
        for key, child in node.children.items()
    }
    if models is None or type(like) is dict:
        if node.kind == "dict":
            return children
        return list(children.values()) if node.kind == "list" else tuple(children.values())
    _, metadata, keys, unflatten = optree.tree_flatten_one_level(like, namespace=NAMESPACE)
    return unflatten(metadata, [children[key] for key in (keys if node.kind == "dict" else models)])


def beside(node: Node, prefix: Any, name: str, where: str = "") -> Iterator[tuple[Node, str, Any]]:
    """Each leaf of the tree prefix `name`, after the node that it covers and the path to both."""
    below = _matched(node, prefix, name + where)
    if below is None:
        yield node, where, prefix
    elif isinstance(node, Branch):
        for key, child in node.children.items():
            yield from beside(child, below[key], name, _below(where, node, key))


def slots(node: Node, where: str) -> Iterator[tuple[int, str]]:
    """The number and the path of each slot in `node`, whose own path is `where`."""
    if isinstance(node, Slot):
        yield node.index, where
    elif isinstance(node, Branch):
        for key, child in node.children.items():
            yield from slots(child, _below(where, node, key))


def layouts(tree: Node, layout: Any) -> dict[int, Layout | None]:
    """What the tree prefix `layout` says about each slot."""
    found = {}
    for node, where, own in beside(tree, layout, "layout"):
        if not isinstance(own, Replicated | Split | None):
            raise InvalidArgumentError(
                f"layout{where} is {checks.shown(own)}. Give pdev.Replicated(), pdev.Split(axis), "
                "None, or a tree of them that is shaped like the state."
            )
        found.update({index: own for index, _ in slots(node, where)})
    return found


def checked_keys(select: Any) -> list[Any]:
    """The argument `select`."""
    if isinstance(select, str | bytes) or not isinstance(select, Iterable):
        shown = checks.shown(select)
        raise InvalidArgumentError(
            f"select must be a list of keys, not {shown}. Write select=[{shown}]."
        )
    return list(select)


def selected(tree: Node, keys: list[Any]) -> Branch:
    """The state `tree` with only these top-level keys."""
    if not isinstance(tree, Branch) or tree.kind != "dict":
        raise InvalidArgumentError(
            f"select takes keys of a dict, but the checkpoint holds {describe(tree)}. "
            "Leave select out."
        )
    held = list(tree.children)
    if missing := [key for key in keys if key not in held]:
        raise InvalidArgumentError(
            f"select has {_listing(missing)}, which the checkpoint lacks. "
            f"Choose from its top-level keys: {_listing(held) or 'it has none'}."
        )
    return Branch("dict", {key: tree.children[key] for key in keys})


def narrowed(prefix: Any, keys: list[Any]) -> Any:
    """A tree prefix of a state, without the top-level keys that are not among these."""
    if not isinstance(prefix, dict) or not all(key in prefix for key in keys):
        return prefix  # so that an error shows it as it was given
    narrow = copy.copy(prefix)  # of its own class
    for key in prefix:
        if key not in keys:
            del narrow[key]
    return narrow


def describe(node: Node) -> str:
    """A node's top level, for messages."""
    if isinstance(node, Branch):
        return f"a {node.kind} of {checks.shown(list(node.children))}"
    return "a leaf"


def to_json(node: Any) -> Any:
    """A node, or a key, as JSON. What JSON would not give back exactly is tagged."""
    if isinstance(node, Slot):
        return {"leaf": node.index}
    if isinstance(node, Branch):
        return {node.kind: [[to_json(key), to_json(x)] for key, x in node.children.items()]}
    if isinstance(node, tuple):
        return {"key": [to_json(part) for part in node]}
    if isinstance(node, bytes):
        return {"bytes": node.hex()}
    if isinstance(node, complex):
        return {"complex": [to_json(node.real), to_json(node.imag)]}
    if isinstance(node, float) and not math.isfinite(node):
        return {"float": repr(node)}
    if isinstance(node, int) and abs(node) > 2**53:
        return {"int": hex(node)}
    if isinstance(node, str) and json.loads(json.dumps(node)) != node:  # adjacent surrogates
        return {"str": list(map(ord, node))}
    return node


def from_json(data: Any, leaves: int) -> Any:
    """The inverse of `to_json`, for a state with that many leaves."""
    match data:
        case {"leaf": index} if len(data) == 1 and type(index) is int and 0 <= index < leaves:
            return Slot(index)
        case {"dict": list(pairs)} | {"list": list(pairs)} | {"tuple": list(pairs)}:
            (kind,) = data
            children = {_key_from_json(key): from_json(x, leaves) for key, x in pairs}
            if len(children) < len(pairs):
                raise ValueError(f"a {kind} in its tree has a key twice")
            return Branch(kind, children)
    return _plain_from_json(data)


def _key_from_json(data: Any) -> Any:
    match data:
        case {"key": list(parts)} if len(data) == 1:
            return tuple(map(_key_from_json, parts))
    return _plain_from_json(data)


def _plain_from_json(data: Any) -> Any:
    match data:
        case None | int() | float() | str():
            return data
        case dict() if len(data) > 1:
            pass  # a tag stands alone
        case {"bytes": str(digits)}:
            return bytes.fromhex(digits)
        case {"complex": [real, imaginary]}:
            return complex(_plain_from_json(real), _plain_from_json(imaginary))
        case {"float": str(text)}:
            return float(text)
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"str": list(points)}:
            return "".join(map(chr, points))
    raise ValueError(f"{checks.shown(data)} is no part of a tree")


def _branch(tree: Any) -> Branch | None:
    """The top level of a user's tree, with its children as they are. `None` for a leaf."""
    if tree is None or optree.tree_is_leaf(tree, namespace=NAMESPACE):
        return None
    if isinstance(tree, dict):
        return Branch("dict", dict(tree))
    children, _, keys, _ = optree.tree_flatten_one_level(tree, namespace=NAMESPACE)
    if optree.is_namedtuple(tree):
        keys = tree._fields
    below: dict[Any, Any] = dict(zip(keys, children, strict=True))
    return Branch("list" if type(tree) is list else "tuple", below)


def _matched(node: Node, tree: Any, where: str) -> dict[Any, Any] | None:
    """The children of `tree` in its own order, under the keys of `node`. `None` for a leaf."""
    given = _branch(tree)
    if given is None:
        return None
    if isinstance(node, Branch) and (node.kind == "dict") == (given.kind == "dict"):
        ours, theirs = node.children, given.children
        if ours.keys() == theirs.keys():
            return theirs
        by_position = node.kind != "dict" and list(range(len(ours))) in (list(ours), list(theirs))
        if by_position and len(ours) == len(theirs):
            return dict(zip(ours, theirs.values(), strict=True))
    raise InvalidArgumentError(
        f"{where} is {describe(given)}, but the state has {describe(node)} there. "
        "Give it the state's containers and keys, or put None there."
    )


def _listing(keys: list[Any]) -> str:
    more = f" and {len(keys) - _SHOWN_KEYS:,} more" * (len(keys) > _SHOWN_KEYS)
    return ", ".join(map(checks.shown, keys[:_SHOWN_KEYS])) + more


def _below(where: str, branch: Branch, key: Any) -> str:
    if not isinstance(key, str):
        return f"{where}[{checks.shown(key)}]"
    if branch.kind != "dict" and key.isidentifier():
        return f"{where}.{key}"
    return f"{where}[{json.dumps(key, ensure_ascii=not key.isprintable())}]"


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return key is None or type(key) in SCALARS
