"""`MPI.Group`: ordered sets of ranks, which take no communication."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from ._constants import IDENT, PROC_NULL, SIMILAR, UNDEFINED, UNEQUAL, error, integer
from ._handles import Handle, checked, predefine
from ._link import link
from ._uncovered import lacks


@dataclass(eq=False)
class Members:
    """What a group refers to."""

    ranks: tuple[int, ...]  # in COMM_WORLD


_NOBODY = Members(())


@lacks("Create_from_session_pset")
class Group(Handle[Members], error_class="ERR_GROUP"):
    @classmethod
    def _with(cls, ranks: Iterable[int]) -> Self:
        members = Members(tuple(ranks))
        return cls._of(members if members.ranks else _NOBODY)

    def Get_size(self) -> int:
        return len(self._state.ranks)

    def Get_rank(self) -> int:
        ranks, own = self._state.ranks, link.job["rank"]
        return ranks.index(own) if own in ranks else UNDEFINED

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: "Group | None" = None
    ) -> list[int]:
        theirs = range(link.job["size"]) if group is None else ranks_of(group)
        places = {rank: place for place, rank in enumerate(theirs)}
        return [
            PROC_NULL if rank == PROC_NULL else places.get(self._member(rank), UNDEFINED)
            for rank in (range(self.Get_size()) if ranks is None else ranks)
        ]

    def Compare(self, group: "Group") -> int:
        ours, theirs = self._state.ranks, ranks_of(group)
        return IDENT if ours == theirs else SIMILAR if set(ours) == set(theirs) else UNEQUAL

    def Dup(self) -> Self:
        return self._with(self._state.ranks)

    @classmethod
    def Union(cls, group1: "Group", group2: "Group") -> Self:
        return cls._with(dict.fromkeys(ranks_of(group1) + ranks_of(group2)))

    @classmethod
    def Intersection(cls, group1: "Group", group2: "Group") -> Self:
        second = set(ranks_of(group2))
        return cls._with(rank for rank in ranks_of(group1) if rank in second)

    @classmethod
    def Difference(cls, group1: "Group", group2: "Group") -> Self:
        second = set(ranks_of(group2))
        return cls._with(rank for rank in ranks_of(group1) if rank not in second)

    def Incl(self, ranks: Sequence[int]) -> Self:
        chosen = list(map(self._member, ranks))
        if len(set(chosen)) < len(chosen):
            raise error("ERR_RANK", f"ranks={list(ranks)} names one twice.")
        return self._with(chosen)

    def Excl(self, ranks: Sequence[int]) -> Self:
        return self.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Sequence[tuple[int, int, int]]) -> Self:
        return self.Incl([rank for triple in ranks for rank in self._range(*triple)])

    def Range_excl(self, ranks: Sequence[tuple[int, int, int]]) -> Self:
        return self.Difference(self, self.Range_incl(ranks))

    def Free(self) -> None:
        if self._state and self is not GROUP_EMPTY:
            self._held = None

    def _member(self, value: int) -> int:
        rank, ranks = integer(value), self._state.ranks
        if not 0 <= rank < len(ranks):
            raise error("ERR_RANK", f"rank {rank} is not in a group of size {len(ranks)}.")
        return ranks[rank]

    def _range(self, first: int, last: int, stride: int) -> range:
        ranks = range(first, last + (1 if stride > 0 else -1), stride) if stride else range(0)
        if not ranks or not all(0 <= end < self.Get_size() for end in (ranks[0], ranks[-1])):
            raise error(
                "ERR_ARG",
                f"{first, last, stride} is no first rank, last rank and stride in a group of "
                f"size {self.Get_size()}.",
            )
        return ranks

    Intersect = Intersection
    size, rank = property(Get_size), property(Get_rank)


def ranks_of(group: Group) -> tuple[int, ...]:
    """The members of an argument, by their ranks in COMM_WORLD."""
    return checked(group, Group, "group")._state.ranks


predefine("GROUP_NULL", Group())
GROUP_EMPTY = predefine("GROUP_EMPTY", Group._of(_NOBODY))
