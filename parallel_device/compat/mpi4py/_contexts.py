"""What a communicator refers to, and the checks of the ranks and tags that are used with it."""

import itertools
from dataclasses import dataclass, field

from ._constants import ANY_SOURCE, ANY_TAG, PROC_NULL, error, integer
from ._wire import SELF

LARGEST_TAG = 2**29 - 1


@dataclass(eq=False)
class Context:
    """A communicator's members. The device knows it by its `number`."""

    ranks: tuple[int, ...]  # in COMM_WORLD
    rank: int
    identity: int  # the same on all members, and unlike that of any other that one of them has
    name: str = ""
    dims: list[int] | None = None  # of a Cartesian one
    periods: list[int] = field(default_factory=list)
    number: int = field(default_factory=itertools.count(SELF + 1).__next__)
    is_freed: bool = False

    def __post_init__(self) -> None:
        self.size = len(self.ranks)

    def root(self, root: int) -> int:
        return self._member(root, "root", "ERR_ROOT", ())

    def dest(self, dest: int) -> int:
        return self._member(dest, "dest", "ERR_RANK", (PROC_NULL,))

    def source(self, source: int) -> int:
        return self._member(source, "source", "ERR_RANK", (PROC_NULL, ANY_SOURCE))

    def member(self, rank: int) -> int:
        return self._member(rank, "rank", "ERR_RANK", ())

    def _member(self, value: int, name: str, kind: str, others: tuple[int, ...]) -> int:
        rank = value if type(value) is int and 0 <= value < self.size else integer(value)
        if not 0 <= rank < self.size and rank not in others:
            raise error(
                kind,
                f"{name}={rank} is not in a communicator of size {self.size}. "
                f"It counts from 0 to {self.size - 1}.",
            )
        return rank


def checked_tag(value: int, may_be_any: bool = False) -> int:
    """The tag of a send, or that of a receive, which `may_be_any`."""
    tag = integer(value)
    if not 0 <= tag <= LARGEST_TAG and not (may_be_any and tag == ANY_TAG):
        raise error("ERR_TAG", f"tag={tag} is not from 0 to {LARGEST_TAG}.")
    return tag
