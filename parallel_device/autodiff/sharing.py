"""Parameters of which every member of a group holds a copy."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from parallel_device.autodiff.recorder import Recorder
from parallel_device.autodiff.transposes import SUM
from parallel_device.rules import trees
from parallel_device.rules.mesh import Over
from parallel_device.spmd.group_call import GroupCall, Interceptor

tie: ContextVar[Callable[[Any, Over], Any] | None] = ContextVar("tie", default=None)
"""How `check_gradients` makes all copies follow the one that it nudges."""


def shared(w: Any, *, over: Over = None) -> Any:
    """Mark the tree `w` as replicated over a group: the identity forward, an all-reduce backward.

    Every member must call it. Wrap a parameter once, and do not all-reduce its gradient as well.
    """
    if (follow := tie.get()) is not None:
        w = follow(w, over)
    with GroupCall("shared") as call:
        call.join(over)
        recorder = call.member.features.get(Interceptor)
        if not isinstance(recorder, Recorder):
            return w
        leaves, structure = trees.flatten(w)
        traced = recorder.record(call, SUM, None, leaves, recorder.values(w, "w"), structure)
        return trees.unflatten(structure, traced)
