"""Comparing gradients with central differences, across all devices."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from autograd.tracer import getval

from device_thread import checks
from device_thread.errors import InvalidArgumentError, MismatchError
from parallel_device.autodiff import gradients, sharing
from parallel_device.autodiff.gradients import Argnum
from parallel_device.host.device import ParallelDevice
from parallel_device.rules import trees
from parallel_device.rules.leaves import Array, local
from parallel_device.rules.mesh import Over
from parallel_device.runtime.call import current_member
from parallel_device.runtime.state import Assignments
from parallel_device.spmd.collectives import all_gather, all_reduce
from parallel_device.spmd.context import Generators


def check_gradients(
    device: ParallelDevice,
    fn: Callable[..., Any],
    *args: Any,
    argnum: Argnum = 0,
    delta: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-6,
) -> None:
    """On the host, raise `MismatchError` unless `grad(fn, argnum)` matches central differences.

    Each element on each device is moved by `delta` both ways, in float64, so keep them few. The
    error names the device, leaf and element that are furthest outside `atol + rtol * |slope|`.
    """
    if not isinstance(device, ParallelDevice):
        raise InvalidArgumentError(f"device must be a ParallelDevice, not {checks.shown(device)}")
    delta, rtol, atol = map(checks.amount, (delta, rtol, atol), ("delta", "rtol", "atol"))
    if not delta:
        raise InvalidArgumentError("delta must be above 0")
    measure = functools.partial(_measure, fn, gradients.checked_argnum(argnum), delta)
    wrong = []
    for name, leaves in zip(device.names, device.collect(measure, *args), strict=True):
        for path, gradient, slope in leaves:
            with np.errstate(all="ignore"):
                excess = np.abs(gradient - slope) - (atol + rtol * np.abs(slope))
            excess = np.where(np.isnan(excess), np.inf, excess)
            for at in map(tuple, np.argwhere(excess > 0).tolist()):
                element = f"{path}{list(at) or ''}"
                wrong.append((excess[at], name, element, gradient[at], slope[at]))
    if wrong:
        _, name, element, gradient, slope = max(wrong, key=lambda row: row[0])
        raise MismatchError(
            f"the gradient is off in {len(wrong)} of its elements. The worst is {element} on "
            f"{name}: grad gives {gradient:.8g}, and central differences give {slope:.8g}. "
            "Look for a wrong custom rule, a value taken out of the trace, or a kink at this point."
        )


def _measure(
    fn: Callable[..., Any], numbers: Sequence[int], delta: float, *args: Any
) -> list[tuple[str, Array, Array]]:
    """On a device: the path, the gradient and the measured slopes of each of its leaves."""
    leaves, structure = gradients.differentiable_leaves(args, numbers)
    paths = trees.paths("args", structure)
    for path, leaf in zip(paths, leaves, strict=True):
        if np.iscomplexobj(leaf):
            raise InvalidArgumentError(f"{path} is complex. Check its two parts as real leaves.")
    leaves = [np.array(leaf, np.float64) for leaf in leaves]

    def at(point: list[Array]) -> Any:
        return _repeatably(fn, *gradients.with_leaves(args, structure, point))

    def moved(element: tuple[int, int] | None, by: float) -> float:
        point = [leaf.copy() for leaf in leaves]
        if element is not None:
            point[element[0]].flat[element[1]] += by
        return float(copies.run(at, point))

    claimed = gradients.grad(at)(leaves)
    copies = _Copies()
    moved(None, 0)
    rank = current_member("check_gradients").rank
    elements = [(index, i) for index, leaf in enumerate(leaves) for i in range(leaf.size)]
    slopes = [np.empty_like(leaf) for leaf in leaves]
    for owner, count in enumerate(all_gather(len(elements))):
        turns = elements if owner == rank else [None] * count
        rises = all_reduce(np.array([moved(each, delta) - moved(each, -delta) for each in turns]))
        if owner == rank:
            for (index, i), rise in zip(elements, rises, strict=True):
                slopes[index].flat[i] = rise / (2 * delta)
    return list(zip(paths, claimed, slopes, strict=True))


def _repeatably(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn`, and undo its draws and assignments, so that each call sees the same world."""
    member = current_member("check_gradients")
    assigned = Assignments(member.feature(Assignments))
    try:
        return fn(*args)
    finally:
        member.feature(Generators).clear()
        member.features[Assignments] = assigned


class _Copies:
    """Makes the copies of a `shared` parameter move as one, from where the first run saw them."""

    def __init__(self) -> None:
        self._resting: list[Any] = []  # the argument of each call of `shared`
        self._calls = 0

    def run(self, fn: Callable[..., Any], *args: Any) -> Any:
        self._calls = 0
        context = contextvars.copy_context()
        context.run(sharing.tie.set, self._follow)
        return context.run(fn, *args)

    def _follow(self, w: Any, over: Over) -> Any:
        leaves, structure = trees.flatten(w)
        now = [np.array(local(getval(leaf))) for leaf in leaves]
        if self._calls == len(self._resting):
            self._resting.append(now)
        own = list(map(_change, now, self._resting[self._calls]))
        self._calls += 1
        changes = zip(leaves, all_reduce(own, over=over), own, strict=True)
        followed = [
            leaf + (total - part) if np.any(total) else leaf for leaf, total, part in changes
        ]
        return trees.unflatten(structure, followed)


def _change(now: Array, before: Array) -> Any:
    return now - before if now.dtype.kind in "fc" else 0
