"""Finding writes that get past an array's read-only flag, by comparing it with a copy."""

import contextlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import optree

from parallel_device.rules import trees
from parallel_device.rules.containers import NAMESPACE
from parallel_device.rules.leaves import SIMPLE, Array, describe
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.state import Assignments, Cell
from parallel_device.runtime.step import Step

WATCHED_BYTES = 64 << 20
"""With more than this, the oldest arrays are checked early and let go."""


class WriteWatch:
    """Watches one run's read-only arrays, a step at a time. Whoever has the turn uses it."""

    def __init__(self) -> None:
        self.found: str | None = None  # what to say of the first write
        self._cells: set[Cell] = set()
        self._replicas: WeakValueDictionary[int, Array] = WeakValueDictionary()
        self._copies: OrderedDict[object, tuple[Array, bytes, str]] = OrderedDict()  # with names
        self._bytes = 0  # of the copies
        self._during = ""

    def note_tensor(self, components: Sequence[Any]) -> None:
        """Remember a replicated tensor, which a later step may capture."""
        if type(components[0]) is np.ndarray and components[0] is components[-1]:
            self._replicas[id(components[0])] = components[0]

    def note_variables(self, step: Step) -> None:
        """Remember the variables that a step has assigned, which a later one may capture."""
        for member in step.members:
            self._cells.update(member.features.get(Assignments, ()))

    def begin(self, step: Step) -> None:
        """Watch what a step's devices are given, or can reach."""
        self._during = f"{step.title} at {stacks.show(step.origin)}"
        for member in step.members:
            assert member.task is not None
            _, _, args, kwargs = member.task
            for index, value in enumerate(args):
                self._watch(value, f"args[{index}]")
            for name, value in kwargs.items():
                self._watch(value, f'kwargs["{name}"]')
        for cell in self._cells:
            self._watch([leaves for leaves, _ in cell.values.values()], "a variable's value")
        if step.id is not None:  # a map may well write to the array that a tensor was made of
            self._watch(list(self._replicas.values()), "a replicated tensor")

    def watch_results(self, operations: Sequence[Operation[Any]]) -> None:
        """Watch what collectives give. A message's receiver has its copy to itself."""
        for each in {id(each.result): each for each in reversed(operations)}.values():
            if each.call.rule and type(each.result) not in SIMPLE:
                call = each.call
                self._watch(each.result, f"the result of {call.name} at {stacks.show(call.site)}")

    def check(self, keep: int = 0) -> None:
        """Compare arrays with their copies and let them go, until `keep` bytes are left."""
        while self._copies and self._bytes > keep:
            _, (array, before, name) = self._copies.popitem(last=False)
            self._bytes -= len(before)
            if self.found is None and _contents(array) != before:
                self.found = (
                    f"a read-only {describe(array)} was changed during {self._during}. It belongs "
                    f"to {name}, whose memory devices may share. np.add.at, torch.from_numpy and "
                    "SciPy's overwrite_* options ignore the read-only flag, so give them a "
                    ".copy(). To write to the array that a tensor was made of, make the tensor "
                    "with copy=True."
                )

    def close(self) -> None:
        """Let go of the run's data."""
        self._cells.clear()

    def _watch(self, tree: Any, name: str) -> None:
        """Keep a copy of each read-only array in `tree`, until the step ends."""
        for array in _read_only_arrays(tree):
            memory = array.ctypes.data, array.shape, array.strides, array.itemsize
            if 0 < array.nbytes <= WATCHED_BYTES and memory not in self._copies:
                self._copies[memory] = array, _contents(array), name
                self._bytes += array.nbytes
                self.check(keep=WATCHED_BYTES)


def _read_only_arrays(tree: Any) -> list[Array]:
    leaves = []
    with contextlib.suppress(RecursionError):  # it contains itself, so it is no tree
        leaves = optree.tree_leaves(tree, trees.is_list_of_scalars, namespace=NAMESPACE)
    arrays = [leaf for leaf in leaves if type(leaf) is np.ndarray and not leaf.dtype.hasobject]
    writable = [array for array in arrays if array.flags.writeable]
    # A device's own state may hold a buffer together with a read-only window on it.
    return [
        array
        for array in arrays
        if not array.flags.writeable and not any(np.may_share_memory(array, x) for x in writable)
    ]


def _contents(array: Array) -> bytes:
    return array.view(f"V{array.itemsize}").tobytes()  # or a record's padding would be undefined
