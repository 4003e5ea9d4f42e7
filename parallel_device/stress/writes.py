"""Finding writes that get past an array's read-only flag, by comparing it with a copy."""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import optree

from parallel_device.rules import trees
from parallel_device.rules.containers import NAMESPACE
from parallel_device.rules.leaves import SIMPLE, Array, describe
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.state import Assignments, Cell
from parallel_device.runtime.step import Step
from parallel_device.stress.controller import Place, describe_place

WATCHED_BYTES = 64 << 20
"""With more than this, the oldest arrays are checked early and let go."""

_FIRST_SUSPECTS, _SMALL_BYTES = range(32), 64 << 10


class _Copy(NamedTuple):
    array: Array
    contents: bytes
    number: int  # among the arrays that the run has watched
    name: str | CallRecord  # of the tree, or the call whose result that is
    tree: Any


class WriteWatch:
    """Watches one run's read-only arrays, a step at a time. Whoever has the turn uses it.

    Arrays with the numbers `suspects`, of up to `most_bytes`, are also compared at each switching
    point. That tells who wrote and when, but would be too slow for all arrays in all runs.
    """

    def __init__(self, suspects: Container[int] = (), most_bytes: int = WATCHED_BYTES) -> None:
        self.found: str | None = None  # what to say of the first write
        self.suspect: int | None = None  # the number of its array, if the writer is not known
        self.is_loan = False
        self._suspects, self._most_bytes = suspects, most_bytes
        self._cells: dict[Cell, None] = {}  # in order, so that the arrays' numbers repeat
        self._replicas: WeakValueDictionary[int, Array] = WeakValueDictionary()
        self._copies: OrderedDict[object, _Copy] = OrderedDict()  # by their memory
        self._close: dict[int, _Copy] = {}  # those of the suspects, by number
        self._numbers = itertools.count()
        self._bytes = 0  # of the copies
        self._during = ""
        self._labels: Sequence[str] = ()
        self._places: dict[int, Place | None] = {}  # by rank, the latest switching point

    @classmethod
    def for_a_first_run(cls) -> "WriteWatch":
        """A write to an array that outlives the run may not come again, so some are suspects."""
        return cls(_FIRST_SUSPECTS, _SMALL_BYTES)

    def note_tensor(self, components: Sequence[Any]) -> None:
        """Remember a replicated tensor, which a later step may capture."""
        if type(components[0]) is np.ndarray and components[0] is components[-1]:
            self._replicas[id(components[0])] = components[0]

    def note_variables(self, step: Step) -> None:
        """Remember the variables that a step has assigned, which a later one may capture."""
        for member in step.members:
            self._cells.update(dict.fromkeys(member.features.get(Assignments, ())))

    def begin(self, step: Step) -> None:
        """Watch what a step's devices are given, or can reach."""
        self._during = f"{step.title} at {stacks.show(step.origin)}"
        self._labels = step.topology.labels
        self._places.clear()
        for member in step.members:
            assert member.task is not None
            _, _, args, kwargs = member.task
            for index, value in enumerate(args):
                self._watch(value, f"args[{index}]")
            for name, value in kwargs.items():
                self._watch(value, f'kwargs["{name}"]')
        for cell in self._cells:
            for leaves, _ in cell.values.values():
                for leaf in leaves:
                    self._watch(leaf, "a variable's value")
        if step.id is not None:  # a map may well write to the array that a tensor was made of
            for replica in list(self._replicas.values()):
                self._watch(replica, "a replicated tensor")

    def watch_results(self, operations: Sequence[Operation[Any]]) -> None:
        """Watch what a collective gives. A message's receiver has its copy to itself."""
        previous = None
        for each in operations:
            if each.result is not previous and type(each.result) not in SIMPLE:
                self._watch(each.result, each.call)
            previous = each.result

    def note_loan(self, broken: str | None) -> None:
        """Count a change to what a started collective has borrowed, if there was one."""
        if broken and not self.found:
            self.found, self.is_loan = broken, True

    def look(self, rank: int, place: Place | None) -> None:
        """The running device is at a switching point, or for `None` at its function's end."""
        before, self._places[rank] = self._places.get(rank), place
        for copy in self._close.values():
            if self.found is None and _contents(copy.array) != copy.contents:
                since = describe_place(before) if before else "its start"
                until = describe_place(place) if place else "its return"
                self._report(copy, f" {self._labels[rank]} changed it between {since} and {until}.")

    def check(self, keep: int = 0) -> None:
        """Compare arrays with their copies and let them go, until `keep` bytes are left."""
        while self._copies and self._bytes > keep:
            _, copy = self._copies.popitem(last=False)
            self._close.pop(copy.number, None)
            self._bytes -= len(copy.contents)
            if self.found is None and _contents(copy.array) != copy.contents:
                self.suspect = copy.number
                self._report(copy, "")

    def close(self) -> None:
        """Let go of the run's data."""
        self._cells.clear()

    def _watch(self, tree: Any, name: str | CallRecord) -> None:
        """Keep a copy of each read-only array in `tree`, until the step ends."""
        for array in _read_only_arrays(tree):
            memory = array.__array_interface__["data"], array.shape, array.strides, array.itemsize
            if 0 < array.nbytes <= WATCHED_BYTES and memory not in self._copies:
                copy = _Copy(array, _contents(array), next(self._numbers), name, tree)
                self._copies[memory] = copy
                if copy.number in self._suspects and array.nbytes <= self._most_bytes:
                    self._close[copy.number] = copy
                self._bytes += array.nbytes
                self.check(keep=WATCHED_BYTES)

    def _report(self, copy: _Copy, writer: str) -> None:
        leaves, structure = trees.flatten(copy.tree)
        places = zip(trees.paths("", structure), leaves, strict=True)
        path = next((path for path, leaf in places if leaf is copy.array), "")
        if isinstance(copy.name, str):
            owner = copy.name + path
        else:
            owner = f"the result{path} of {describe_place((copy.name.name, copy.name.site))}"
        self.found = (
            f"a read-only {describe(copy.array)} was changed during {self._during}. It belongs to "
            f"{owner}, whose memory devices may share.{writer} np.add.at, torch.from_numpy and "
            "SciPy's overwrite_* options ignore the read-only flag, so give them a .copy(). To "
            "write to the array that a tensor was made of, make the tensor with copy=True."
        )


def _read_only_arrays(tree: Any) -> list[Array]:
    if type(tree) is np.ndarray:
        return [] if tree.flags.writeable or tree.dtype.hasobject else [tree]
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
