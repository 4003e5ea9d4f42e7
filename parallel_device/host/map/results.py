"""What becomes of the chunks' results, whether they are rows of an output or terms of a total."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from device_thread.errors import InvalidArgumentError, MismatchError
from parallel_device.host.map.kinds import Rows
from parallel_device.rules import trees
from parallel_device.rules.foreign import Library, library_of
from parallel_device.rules.leaves import SIMPLE, DeviceLocal, UnfitLeafError
from parallel_device.rules.trees import Structure

Parts: TypeAlias = tuple[list[Any], Structure, dict[int, Library]]
"""A result's leaves, its structure, and by index the library of those that were another's."""

_NO_GRADIENT = (
    "is a torch tensor that requires a gradient, and none would flow back to it. Return its "
    ".detach(), or use torch.no_grad() inside the function: the caller's does not reach a device."
)


class Chunk(NamedTuple):
    """One chunk's result, taken apart."""

    rows: Rows
    leaves: list[Any]
    structure: Structure
    libraries: dict[int, Library]

    def name(self, index: int) -> str:
        """What messages call a leaf."""
        return f"{trees.path('the result', self.structure, index)} for {self.rows}"

    def other_structure(self, call: str, expected: str, remedy: str = "") -> MismatchError:
        """The error if it has other containers than those of which `expected` tells."""
        return MismatchError(
            f"in {call}, the result for {self.rows} is {self._tree()}, but {expected}. "
            f"Every chunk must return the same containers and keys.{remedy}"
        )

    def as_expected(self) -> str:
        """What `other_structure` says of this chunk, if it came first."""
        return f"{self.rows} gave {self._tree()}"

    def _tree(self) -> str:
        if self.structure is None and not hasattr(self.leaves[0], "dtype"):
            return type(self.leaves[0]).__name__
        return trees.describe_tree(self.structure, self.leaves)


class ChunkResults(ABC):
    """Takes in each chunk's result."""

    in_order: bool
    """Whether `add` must be called in chunk order, and by one device at a time."""

    @staticmethod
    @abstractmethod
    def pack(result: Any) -> Any:
        """On the device, put what the function has returned into the form that `accept` takes."""

    @abstractmethod
    def accept(self, rows: Rows, window: Rows, packed: Any) -> Any:
        """What `add` is to get for `rows`, for which the function was given `window`.

        If that may have to wait, it is a copy, since the function may reuse its buffers.
        """

    @abstractmethod
    def add(self, accepted: Any, /) -> None:
        """Check a chunk against the others, and take it in."""

    @abstractmethod
    def result(self) -> Any:
        """What the caller gets, once every chunk is in."""


def take_apart(call: str, result: Any, admit: Callable[[Any], Any]) -> Parts:
    """The parts of a result. Whatever is no plain array or scalar goes through `admit`."""
    leaves, structure = trees.flatten(result, "the result")
    libraries = {}
    for index, leaf in enumerate(leaves):
        if leaf.dtype.hasobject if type(leaf) is np.ndarray else type(leaf) not in SIMPLE:
            try:
                while isinstance(leaf, DeviceLocal):
                    leaf = leaf._here()
                if (library := library_of(leaf)) is not None:
                    libraries[index] = library
                    if getattr(leaf, "grad_fn", None) is not None:
                        raise UnfitLeafError(_NO_GRADIENT)
                leaves[index] = admit(leaf)
            except UnfitLeafError as unfit:
                where = trees.path("the result", structure, index)
                raise InvalidArgumentError(f"in {call}, {where} {unfit}") from None
    return leaves, structure, libraries
