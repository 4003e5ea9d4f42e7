"""The containers of trees that optree does not know by itself."""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import optree

from device_thread import checks
from device_thread.errors import InvalidArgumentError

NAMESPACE = "parallel_device"
"""Every call of optree names it."""

Class = TypeVar("Class", bound=type)
_DICTS = (dict, defaultdict)
_SORTABLE = frozenset((str, int))


def register_dataclass(cls: Class) -> Class:
    """A class decorator that makes a dataclass a tree, whose children are its fields.

    Instances are rebuilt from their fields alone, without `__init__` or `__post_init__`.

    >>> import dataclasses, numpy as np, parallel_device as pdev
    >>> @pdev.register_dataclass
    ... @dataclasses.dataclass
    ... class Batch:
    ...     images: np.ndarray
    >>> with pdev.ParallelDevice(2) as device:
    ...     device.unpack(device.split(Batch(np.arange(3))))
    [Batch(images=array([0, 1])), Batch(images=array([2]))]
    """
    if not isinstance(cls, type) or not dataclasses.is_dataclass(cls):
        raise InvalidArgumentError(
            f"register_dataclass takes a dataclass, not {checks.shown(cls)}. "
            "Put @dataclasses.dataclass on the line below it."
        )
    names = tuple(field.name for field in dataclasses.fields(cls))
    register(cls, partial(_fields, names), partial(_instance, cls, names), optree.GetAttrEntry)
    return cls


def register(cls: type, flatten: Any, unflatten: Any, entry: type[optree.PyTreeEntry]) -> None:
    """Make a class a tree, unless it is one. `registration` gives these arguments back."""
    try:
        optree.register_pytree_node(
            cls, flatten, unflatten, path_entry_type=entry, namespace=NAMESPACE
        )
    except ValueError:
        if registration(cls) is None:
            raise


def registration(cls: type) -> tuple[Any, ...] | None:
    """How a class was made a tree in our namespace, if it was."""
    found = optree.register_pytree_node.get(cls, namespace=NAMESPACE)
    if found is None or found.namespace != NAMESPACE:
        return None
    return cls, found.flatten_func, found.unflatten_func, found.path_entry_type


def _fields(names: tuple[str, ...], instance: Any) -> tuple[list[Any], None, tuple[str, ...]]:
    return [getattr(instance, name) for name in names], None, names


def _instance(cls: type, names: tuple[str, ...], _: None, children: Iterable[Any]) -> Any:
    instance: Any = object.__new__(cls)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(instance, name, child)  # even if it is frozen
    return instance


# optree sorts a dict's keys, so that their order does not count. It cannot sort `Enum`s.


def has_enum_keys(kind: type, keys: Any, below: Sequence[Any]) -> bool:
    """For `PyTreeSpec.walk`: whether this node or one below it is a dict with such keys."""
    if kind in _DICTS:
        keys = keys if kind is dict else keys[1]
        if not _SORTABLE.issuperset(map(type, keys)) and any(map(_is_enum, keys)):
            return True
    return True in below


def with_sorted_enums(tree: Any) -> Any:
    """`tree` with stand-ins for those dicts. Unflattening gives the dicts back, in their order."""
    return optree.tree_map(
        lambda node: _EnumDict(node) if _is_enum_dict(node) else node,
        tree,
        is_leaf=_is_enum_dict,
        namespace=NAMESPACE,
    )


@dataclasses.dataclass(frozen=True)
class _Keys:
    in_order: tuple[Any, ...]
    blank: dict[Any, None] = dataclasses.field(compare=False)  # has the dict's own order and class

    def __repr__(self) -> str:
        return repr(self.in_order)


@dataclasses.dataclass
class _EnumDict:
    given: dict[Any, Any]

    def flatten(self) -> tuple[list[Any], _Keys, tuple[Any, ...]]:
        keys, blank = tuple(sorted(self.given, key=_spelled)), self.given.copy()
        blank.update(dict.fromkeys(keys))
        return with_sorted_enums([self.given[key] for key in keys]), _Keys(keys, blank), keys

    @staticmethod
    def unflatten(keys: _Keys, children: Iterable[Any]) -> dict[Any, Any]:
        rebuilt = keys.blank.copy()
        rebuilt.update(zip(keys.in_order, children, strict=True))
        return rebuilt


register(_EnumDict, _EnumDict.flatten, _EnumDict.unflatten, optree.MappingEntry)


def _is_enum_dict(node: Any) -> bool:
    return type(node) in _DICTS and any(map(_is_enum, node))


def _is_enum(key: Any) -> bool:
    if isinstance(key, tuple):
        return any(map(_is_enum, key))
    return isinstance(key, enum.Enum) and not isinstance(key, int | str)


def _spelled(key: Any) -> str:
    if isinstance(key, tuple):
        return repr(list(map(_spelled, key)))
    return f"{type(key).__qualname__}.{key.name}" if isinstance(key, enum.Enum) else repr(key)
