"""Differentiating a function in device code."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from autograd.tracer import getval, isbox

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.autodiff.recorder import Recorder
from parallel_device.autodiff.tape import Tape, blank, cast
from parallel_device.rules import trees
from parallel_device.rules.leaves import NUMBERS, Leaf, describe, local
from parallel_device.rules.trees import Structure
from parallel_device.runtime.call import current_member
from parallel_device.spmd.group_call import Interceptor

Argnum: TypeAlias = int | tuple[int, ...]


def grad(fn: Callable[..., Any], argnum: Argnum = 0) -> Callable[..., Any]:
    """Make a function that gives the gradient of the sum over devices of the scalar `fn(...)`.

    It is taken with respect to this device's own argument `argnum`, a tree of floats; a tuple
    of numbers gives a tuple of gradients. Divide a loss that a group replicates by `size(over)`.
    """
    both = value_and_grad(fn, argnum)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[1]

    return gradient


def value_and_grad(fn: Callable[..., Any], argnum: Argnum = 0) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the function gives `(value, gradient)`. The value is this device's own."""
    _require_function(fn)
    numbers = checked_argnum(argnum)

    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, pullback = _trace("grad", fn, args, kwargs, numbers)
        plain = getval(value)
        if not _is_of_kind(plain, "iuf") or np.ndim(plain):
            got = describe(plain) if _is_of_kind(plain, "biufc") else checks.shown(plain)
            raise InvalidArgumentError(
                f"grad needs a function that returns one real number, not {got}. "
                "Sum the result, or use vjp."
            )
        gradients = pullback(1.0)
        return value, gradients if isinstance(argnum, tuple) else gradients[0]

    return value_and_gradient


def vjp(fn: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Return `fn(*args)` and its pullback, which can be called again and again.

    The pullback takes a cotangent, a tree like the value, and gives one gradient for each
    argument. It makes collectives if `fn` did, so all members must call it together.
    """
    _require_function(fn)
    return _trace("vjp", fn, args, {}, range(len(args)))


def _trace(
    call: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    numbers: Sequence[int],
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    member = current_member(call)
    leaves, structure = differentiable_leaves(args, numbers)
    tape = Tape()
    found: list[list[Leaf]] = []  # where the first junction leaves the gradients

    def keep(gradients: list[Leaf]) -> list[Leaf]:
        found.append(gradients)
        return []

    args = with_leaves(args, structure, tape.junction([], leaves, keep))
    outer = member.features.get(Interceptor)
    member.features[Interceptor] = Recorder([*(outer.tapes if outer else ()), tape])
    try:
        outputs, out_structure = trees.flatten(fn(*args, **kwargs))
    finally:
        member.features[Interceptor] = outer

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        tape.pull_back(outputs, _checked_cotangent(cotangent, outputs, out_structure))
        # Copies, since a gradient may be a collective's result, the cotangent or another gradient.
        own = [np.array(g) if isinstance(g, np.ndarray) else g for g in found.pop()]
        by_number = trees.unflatten(structure, own)
        return tuple(by_number[number] for number in numbers)

    return trees.unflatten(out_structure, [tape.peel(leaf) for leaf in outputs]), pullback


def checked_argnum(argnum: Argnum) -> list[int]:
    """The positions that `argnum` names."""
    numbers = argnum if isinstance(argnum, tuple) else (argnum,)
    return [checks.integer(number, "argnum", least=0) for number in numbers]


def differentiable_leaves(
    args: Sequence[Any], numbers: Sequence[int]
) -> tuple[list[Leaf], Structure]:
    """The leaves of the chosen arguments, as a tree whose paths read `args[0]["bias"]`."""
    if max(numbers, default=-1) >= len(args):
        raise InvalidArgumentError(
            f"argnum={max(numbers)} is past the {len(args)} positional arguments. "
            "Pass by position the argument to differentiate."
        )
    given, structure = trees.flatten({number: args[number] for number in numbers})
    plain, _ = trees.flatten_data(trees.unflatten(structure, list(map(getval, given))), "args")
    for index, leaf in enumerate(plain):
        if not _is_of_kind(leaf, "fc"):
            raise InvalidArgumentError(
                f"{trees.path('args', structure, index)} is {describe(leaf)}, which has no "
                "gradient. Convert it to float, or pass it in an argument of its own."
            )
    return [box if isbox(box) else leaf for box, leaf in zip(given, plain, strict=True)], structure


def with_leaves(args: Sequence[Any], structure: Structure, leaves: Sequence[Leaf]) -> list[Any]:
    """`args`, with new leaves in place of its `differentiable_leaves`."""
    chosen = trees.unflatten(structure, leaves)
    return [chosen.get(number, arg) for number, arg in enumerate(args)]


def _checked_cotangent(cotangent: Any, outputs: list[Leaf], expected: Structure) -> list[Leaf]:
    leaves, structure = trees.flatten(cotangent)
    if structure != expected:
        wanted = "one array or scalar" if expected is None else trees.describe_tree(expected, [])
        raise InvalidArgumentError(
            f"the cotangent must have the structure of the value, {wanted}."
            + trees.asarray_hint(structure, leaves)
        )
    for index, output in enumerate(outputs):
        if isbox(output):
            leaf = leaves[index] if isbox(leaves[index]) else local(leaves[index])
            plain, like = getval(leaf), blank(output)
            kinds = "biufc" if np.iscomplexobj(like) else "biuf"
            if not _is_of_kind(plain, kinds) or np.shape(plain) != np.shape(like):
                raise InvalidArgumentError(
                    f"{trees.path('cotangent', structure, index)} must be like the value, "
                    f"{describe(like)}, not {checks.shown(plain)}"
                )
            leaves[index] = cast(leaf, like)
    return leaves


def _is_of_kind(leaf: Any, kinds: str) -> bool:
    is_data = type(leaf) in NUMBERS or isinstance(leaf, np.ndarray | np.generic)
    return is_data and np.asarray(leaf).dtype.kind in kinds


def _require_function(fn: object) -> None:
    if not callable(fn):
        raise InvalidArgumentError(f"fn must be a function, not {checks.shown(fn)}")
