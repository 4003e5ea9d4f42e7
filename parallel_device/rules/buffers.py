"""The buffers in `out=`: they must fit, and writing one must spoil nothing that is still needed."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from device_thread.errors import InvalidArgumentError
from parallel_device.rules import aliasing, arrays, foreign, trees
from parallel_device.rules.folding import fold_for
from parallel_device.rules.leaves import Array, UnfitLeafError, as_leaf, describe, is_phantom
from parallel_device.rules.rule import Offer

_Use: TypeAlias = tuple[Array, int, int]
"""An array, the position of the offer that has it, and the index of its leaf."""


def attach(offer: Offer, out: object, op: str) -> None:
    """Check one member's `out=`, and put its buffers in the offer."""
    leaves, structure = offer.leaves, offer.structure
    buffers, out_structure = trees.flatten(out, "out")
    if out_structure != structure:
        raise InvalidArgumentError(
            f"out must have the structure of x, {trees.describe_tree(structure, leaves)}"
        )
    offer.restorers = {}
    for index, buffer in enumerate(buffers):
        if is_phantom(leaves[index]):
            continue
        leaves[index] = np.asarray(leaves[index])  # a scalar too must keep the dtype checked here
        try:
            if type(buffer) is not np.ndarray and foreign.library_of(buffer):
                buffers[index], offer.restorers[index] = as_leaf(buffer), partial(_given, buffer)
                if not buffers[index].flags.writeable:
                    raise UnfitLeafError(
                        "cannot be written: it is a JAX array, or an expanded or conjugate view. "
                        "Pass no out, or a torch tensor with its own memory, such as a .clone()."
                    )
            _require_room(buffers[index], op, leaves[index])
        except UnfitLeafError as unfit:
            raise InvalidArgumentError(f"{trees.path('out', structure, index)} {unfit}") from None
    offer.out = buffers
    keep_apart([offer])  # its meeting may be held in another process, which cannot see this memory


def keep_apart(offers: Sequence[Offer]) -> None:
    """Refuse buffers that overlap each other, and copy the inputs that a write could spoil."""
    written: list[_Use] = []
    read: list[_Use] = []
    for position, offer in enumerate(offers):
        for index, leaf in enumerate(offer.leaves):
            if isinstance(leaf, np.ndarray):
                out = None if offer.out is None else offer.out[index]
                if out is not None:
                    written.append((out, position, index))
                # A small leaf has been read before anything is written.
                if leaf is not out and leaf.nbytes > arrays.LARGE_BYTES:
                    read.append((leaf, position, index))
    if len(written) + len(read) > 1 and _may_overlap(written, read):
        _resolve(offers, written, read)


def _may_overlap(written: list[_Use], read: list[_Use]) -> bool:
    """The quick test: False if each buffer lies in an allocation that nothing else here uses."""
    owners = []
    for array, _, _ in written + read:
        if (owner := aliasing.owner(array)) is None:
            return True
        owners.append(id(owner))
    taken = set(owners[: len(written)])
    return len(taken) < len(written) or not taken.isdisjoint(owners[len(written) :])


def _resolve(offers: Sequence[Offer], written: list[_Use], read: list[_Use]) -> None:
    # Within one leaf, equal views do no harm: each element is read before its total is written.
    buffers: dict[object, _Use] = {}
    inputs: dict[object, list[_Use]] = {}
    for use in written:
        buffers.setdefault(_view(use), use)
    for use in read:
        if (view := _view(use)) not in buffers:
            inputs.setdefault(view, []).append(use)
    distinct = list(buffers.values())
    book = aliasing.AddressBook([array for array, _, _ in distinct])
    if pair := book.first_overlap():
        raise _overlap_error(offers, *(distinct[index] for index in pair))
    for uses in inputs.values():
        array = uses[0][0]
        if book.overlapping(array):
            copy = array.copy()
            for _, position, index in uses:
                offers[position].leaves[index] = copy


def _view(use: _Use) -> object:
    array, _, index = use
    return index, array.ctypes.data, array.dtype, array.shape, array.strides


def _overlap_error(offers: Sequence[Offer], *uses: _Use) -> InvalidArgumentError:
    first, second = (trees.path("out", offers[at].structure, index) for _, at, index in uses)
    one, other = (position for _, position, _ in uses)
    if one != other:
        first, second = f"{first} of the group's member {one}", f"{second} of member {other}"
    return InvalidArgumentError(
        f"{first} and {second} share memory, so one result would spoil the other. "
        "Give each its own buffer, or pass no out."
    )


def _given(buffer: object, filled_view: Array) -> object:
    return buffer


def _require_room(buffer: object, op: str, value: Array) -> None:
    if not isinstance(buffer, np.ndarray) or not buffer.flags.writeable:
        raise UnfitLeafError(
            "must be a writable array. Arguments and results of collectives are read-only: "
            "make a buffer with np.empty_like or .copy()."
        )
    if type(buffer) is not np.ndarray:
        as_leaf(buffer)
    dtype = fold_for(op, value.dtype).dtype
    if buffer.dtype != dtype or buffer.shape != value.shape:
        raise UnfitLeafError(
            f"is {describe(buffer)}, but the {op} is {dtype}{list(value.shape)}. "
            "Nothing is cast to fit: give out that dtype and shape."
        )
