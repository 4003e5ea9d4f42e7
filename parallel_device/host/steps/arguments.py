"""What each device gets for the arguments of a step."""

import contextlib
import contextvars
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import optree

from device_thread import checks
from device_thread.errors import FailedPreconditionError, InvalidArgumentError, printable
from parallel_device.host.core import Core
from parallel_device.host.steps.futures import StepFuture
from parallel_device.host.tensors import packing
from parallel_device.host.tensors.per_device import PerDevice
from parallel_device.host.tensors.tensor import ParallelTensor, localized
from parallel_device.host.tensors.variable import Variable
from parallel_device.rules import trees
from parallel_device.rules.containers import NAMESPACE
from parallel_device.rules.leaves import (
    SCALARS,
    Array,
    UnfitLeafError,
    describe,
    read_only,
    require_plain_elements,
)
from parallel_device.rules.trees import Structure
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.step import Task

Placement: TypeAlias = Literal["silent", "warn", "explicit", "silent_for_int32"]

_Source: TypeAlias = Sequence[Any] | StepFuture
"""One leaf: a value for each device, or the future that will have them."""

_DATA = (ParallelTensor, np.ndarray, StepFuture, PerDevice)
_PLACE_IT = "Pass device.replicate(...) or device.split(...) of it."


def checked_placement(placement: Any) -> Placement:
    """Check the name of a placement policy."""
    for policy in get_args(Placement):
        if isinstance(placement, str) and placement == policy:
            checked: Placement = policy
            return checked
    raise InvalidArgumentError(
        f"placement must be one of {', '.join(map(repr, get_args(Placement)))}, "
        f"not {checks.shown(placement)}"
    )


class Arguments:
    """A step's call, checked and taken apart when it is made, and put together when it begins."""

    __slots__ = ("_columns", "_context", "_core", "_deferred", "_keywords", "_placement", "fn")

    def __init__(
        self,
        core: Core,
        placement: Placement,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Any,
    ) -> None:
        checks.function(fn, "fn")
        self._core = core
        self._placement = placement
        self.fn = fn
        self._context = contextvars.copy_context()
        self._keywords: list[str] = []  # the names of the last arguments
        self._columns: list[Sequence[Any]] = []  # for each argument, its value on each device
        # What is put together only when the step begins, by the index of its empty column.
        self._deferred: dict[int, tuple[list[_Source], Structure]] = {}
        for index, value in enumerate(args):
            self._add(value, index)
        if kwargs is not None:
            if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
                raise InvalidArgumentError(
                    f"kwargs must be a dict with string keys, not {checks.shown(kwargs)}"
                )
            self._keywords = list(kwargs)
            for name, value in kwargs.items():
                self._add(value, name)

    def tasks(self) -> list[Task]:
        """Each device's call. Futures among the arguments must have settled."""
        columns = self._columns.copy()
        for index, (sources, structure) in self._deferred.items():
            columns[index] = self._put_together(sources, structure)
        rows = zip(*columns, strict=True) if columns else [()] * self._core.topology.size
        copy_context, fn = self._context.copy, self.fn
        if not self._keywords:
            return [(copy_context(), fn, row, {}) for row in rows]
        count = len(columns) - len(self._keywords)
        return [
            (copy_context(), fn, row[:count], dict(zip(self._keywords, row[count:], strict=True)))
            for row in rows
        ]

    def _add(self, value: Any, key: int | str) -> None:
        if type(value) is ParallelTensor and value._core is self._core:
            self._columns.append(value._arguments() if value._library else value._components)
        elif type(value) in SCALARS:
            self._columns.append([value] * self._core.topology.size)
        else:
            self._deferred[len(self._columns)] = self._take_apart(value, key)
            self._columns.append(())

    def _take_apart(self, value: Any, key: int | str) -> tuple[list[_Source], Structure]:
        leaves, structure = [value], None
        if not isinstance(value, _DATA):
            # A container without data is a leaf here, so that it arrives as itself.
            leaves, containers = optree.tree_flatten(
                value, lambda x: not self._holds_data(x), namespace=NAMESPACE
            )
            structure = None if containers.is_leaf() else containers
        sources: list[_Source] = []
        for index, leaf in enumerate(leaves):
            try:
                sources.append(self._source(localized(leaf)))
            except UnfitLeafError as unfit:
                where = self._names(key, structure)[index]
                raise InvalidArgumentError(f"{where} {unfit}") from None
        if self._placement == "warn":
            self._warn_of_plain_arrays(leaves, key, structure)
        return sources, structure

    def _warn_of_plain_arrays(
        self, leaves: list[Any], key: int | str, structure: Structure
    ) -> None:
        plain = [index for index, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)]
        names = self._names(key, structure) if plain else []
        for index in plain:
            warnings.warn(
                f"{printable(names[index])} is a plain array, {describe(leaves[index])}, "
                f"and is replicated on every device. {_PLACE_IT}",
                stacklevel=stacks.warning_level(),
            )

    def _source(self, leaf: Any) -> _Source:
        core = self._core
        if type(leaf) is ParallelTensor:
            return leaf._arguments() if leaf._core is core else leaf._here()
        if type(leaf) is PerDevice:
            return (
                leaf._components if leaf._core is core else [_enclosing(leaf)] * core.topology.size
            )
        if isinstance(leaf, StepFuture):
            if leaf.step.topology is not core.topology:
                raise UnfitLeafError(
                    "is a future of another ParallelDevice. Unpack its result on that device first."
                )
            return leaf
        if self._is_foreign_variable(leaf):
            raise UnfitLeafError(
                f"is a variable of another ParallelDevice, {leaf.device!r}, whose assignments "
                "this step could not undo. Make one with this device's variable()."
            )
        if isinstance(leaf, np.ndarray):
            self._require_placeable(leaf)
            leaf = read_only(leaf)
        return [leaf] * core.topology.size

    def _holds_data(self, value: Any) -> bool:
        if type(value) in SCALARS:
            return False
        if isinstance(value, _DATA):
            return True
        try:
            leaves = optree.tree_leaves(value, trees.is_list_of_scalars, namespace=NAMESPACE)
        except RecursionError:  # it contains itself, so it is no tree
            return False
        kinds = set(map(type, leaves))
        return any(issubclass(kind, _DATA) for kind in kinds) or (
            Variable in kinds and any(map(self._is_foreign_variable, leaves))
        )

    def _is_foreign_variable(self, leaf: Any) -> bool:
        """Whether it belongs neither to this device nor to one that encloses it."""
        return type(leaf) is Variable and leaf._core is not self._core and not leaf._member()

    def _require_placeable(self, array: Array) -> None:
        require_plain_elements(array)
        placement = self._placement
        if placement == "explicit" or (placement == "silent_for_int32" and array.dtype != np.int32):
            raise UnfitLeafError(
                f"is a plain array, {describe(array)}, which placement={placement!r} "
                f"refuses. {_PLACE_IT}"
            )

    def _put_together(self, sources: list[_Source], structure: Structure) -> Sequence[Any]:
        columns = [
            packing.unpack(self._core, s.as_argument(), fetch=False)
            if isinstance(s, StepFuture)
            else s
            for s in sources
        ]
        if structure is None:
            return columns[0]
        return [structure.unflatten(leaves) for leaves in zip(*columns, strict=True)]

    def _names(self, key: int | str, structure: Structure) -> list[str]:
        """For each leaf, such as `args[1]["w"] (params of train)`."""
        if isinstance(key, str):
            return trees.paths(f'kwargs["{key}"]', structure)
        paths = trees.paths(f"args[{key}]", structure)
        with contextlib.suppress(TypeError, ValueError, IndexError, AttributeError):
            parameter = list(inspect.signature(self.fn).parameters)[key]
            return [f"{path} ({parameter} of {self.fn.__name__})" for path in paths]
        return paths


def _enclosing(handle: PerDevice[Any]) -> Any:
    """The object of the device whose code starts this step."""
    try:
        return handle.value
    except FailedPreconditionError:
        raise UnfitLeafError(
            f"is a PerDevice of another ParallelDevice, {handle._device!r}, and its objects stay "
            "there. Make one with this device's create()."
        ) from None
