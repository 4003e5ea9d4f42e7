"""What the members of a collective tell each other, and what each of them makes of it."""

import contextlib
import itertools
import pickle
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from device_thread.errors import InvalidArgumentError
from parallel_device.mpi.peers import leaves, transfers
from parallel_device.mpi.peers.leaves import ARRAY, LARGE, NUMBER, SCALAR, Form
from parallel_device.mpi.peers.links import Link
from parallel_device.mpi.peers.network import Network
from parallel_device.mpi.peers.pieces import Piece, Source
from parallel_device.mpi.wire import packing, portable
from parallel_device.rules.agreement import DisagreementError
from parallel_device.rules.leaves import Leaf
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Offer, Rule
from parallel_device.rules.trees import Structure
from parallel_device.runtime.failures.stacks import Site


class Header:
    """One member's call without its values. Equal calls from one line have equal `data`."""

    def __init__(self, data: bytes, fields: Sequence[Any] | None = None) -> None:
        self.data = data
        self.rule: Rule
        self.forms: tuple[Form, ...]
        self.tree: bytes | None  # the structure, whose unpickling may run users' code
        fields = fields or pickle.loads(data)
        self.rule, self.label, self.own, self.forms, self.tree, self.site, self.tag = fields

    @classmethod
    def of(cls, offer: Offer, forms: tuple[Form, ...], site: Site | None, tag: int) -> "Header":
        """This member's header. `tag` is the one with which it sends in this group."""
        tree = None if offer.structure is None else packing.dumps(offer.structure)
        fields = offer.rule, offer.label, offer.own, forms, tree, portable.site(site), tag
        header = cls(pickle.dumps(fields, 5), fields)
        header.structure = offer.structure
        return header

    @cached_property
    def structure(self) -> Structure:
        """The containers around the leaves."""
        return None if self.tree is None else pickle.loads(self.tree)


class Agreement:
    """All members' headers, by position, and the transfers that they call for. Immutable.

    Every member derives the same transfers. Whether the call is sound, the rule says afterwards.
    """

    def __init__(self, network: Network, group: Group, headers: list[Header]) -> None:
        self.headers = headers
        distinct = set(headers)
        self.is_uniform = len(distinct) == 1
        self.has_own = any(header.own is not None for header in distinct)
        self.is_bare = all(header.tree is None for header in self._givers())
        # Then every member gives one leaf of one kind, which rides along, and gets one.
        self.is_simple = self.is_uniform and self.is_bare and _is_simple(headers[0])
        self._large = {i for h in distinct for i, form in enumerate(h.forms) if form[0] == LARGE}
        self.moves: dict[int, transfers.Move] = {}  # by the index of the leaf
        if self._large and all(_is_array(h, i) for h in self._givers() for i in self._large):
            link = Link(network, group, [header.tag for header in headers])
            with contextlib.suppress(DisagreementError, InvalidArgumentError):  # nothing moves
                self.moves = {i: transfers.plan(link, self._pieces(i)) for i in sorted(self._large)}

    def offers(self, values: Sequence[bytes]) -> list[Offer]:
        """The members' offers, from the values that rode along. Pieces stand for large arrays."""
        if self.is_uniform and not self._large and values.count(values[0]) == len(values):
            return [self.offer(0, values[0])] * len(values)  # so a barrier is quick in any group
        return list(map(self.offer, itertools.count(), values))

    def column(self, values: Sequence[bytes]) -> list[Leaf]:
        """The members' leaves, if it `is_simple`."""
        forms = self.headers[0].forms
        return [leaves.decode(forms, pickle.loads(each))[0] for each in values]

    def offer(self, position: int, values: bytes) -> Offer:
        """One of `offers`."""
        header = self.headers[position]
        given = leaves.decode(header.forms, pickle.loads(values))
        for index in self._large:
            if _is_array(header, index):
                given[index] = _piece(header, index, position)
        return Offer(header.rule, header.label, given, header.structure, header.own, is_remote=True)

    def _givers(self) -> list[Header]:
        giver = self.headers[0].rule.giver()
        return self.headers if giver is None else [self.headers[giver]]

    def _pieces(self, index: int) -> list[Offer]:
        """The offers as they would be with one leaf alone."""
        offers = []
        for position, header in enumerate(self.headers):
            given = [_piece(header, index, position)] if _is_array(header, index) else []
            offers.append(Offer(header.rule, header.label, given, None, header.own))
        return offers


def _is_simple(header: Header) -> bool:
    if header.rule.has_root or header.own is not None:
        return False
    return header.forms[0][0] in (SCALAR, NUMBER, ARRAY)


def _is_array(header: Header, index: int) -> bool:
    return index < len(header.forms) and header.forms[index][0] in (ARRAY, LARGE)


def _piece(header: Header, index: int, position: int) -> Piece:
    _, dtype, shape = header.forms[index]
    return Piece(shape, np.dtype(dtype), Source(position))
