"""`map_tasks`: a function over any Python values."""

import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.host.map.work import Work
from parallel_device.runtime.failures import outcomes

_END = object()


class Tasks(Work):
    """One task for each item of the iterables, which are read only when a device is idle."""

    noun, call, count = "task", "map_tasks", sys.maxsize
    reads_in_order, adds_in_order = True, False

    def __init__(self, fn: Callable[..., Any], iterables: Sequence[Any]) -> None:
        checks.function(fn, "fn")
        if not iterables:
            raise InvalidArgumentError(
                "map_tasks needs at least one iterable after the function, such as range(10)"
            )
        self.function = fn
        self._iterators = list(itertools.starmap(_iterator, enumerate(iterables)))
        self._finite = [i for i, each in enumerate(self._iterators) if not _is_endless(each)]
        self.total = _common_length(iterables)
        self._has_ended = False  # it belongs to the device that reads
        self._results: dict[int, Any] = {}  # each use is atomic

    def read(self, index: int) -> Sequence[Any] | None:
        if self._has_ended:
            return None
        items: list[Any] = []
        try:
            for iterator in self._iterators:
                items.append(next(iterator, _END))
        except Exception as error:
            outcomes.add_note(
                error,
                f"Raised in map_tasks, reading task {index} from iterables[{len(items)}]. The "
                "devices' threads do the reading; to do it on your own, pass a list(...) of it.",
            )
            raise
        ended = [i for i in self._finite if items[i] is _END]
        if not ended:
            return items
        if longer := [i for i in self._finite if i not in ended]:
            raise _unequal(ended[0], index, longer[0], "more")
        self._has_ended = True
        return None

    def name(self, index: int) -> str:
        return f"task {index}"

    def describe(self, index: int, arguments: Sequence[Any]) -> str:
        return f"task {index}: {', '.join(map(checks.shown, arguments))}"

    def size(self, index: int) -> int:
        return 1

    def accept(self, index: int, result: Any) -> tuple[int, Any]:
        return index, result

    def add(self, accepted: tuple[int, Any]) -> None:
        index, result = accepted
        self._results[index] = result

    def result(self) -> list[Any]:
        return [self._results[index] for index in range(len(self._results))]


def _iterator(index: int, iterable: Any) -> Iterator[Any]:
    if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
        raise InvalidArgumentError(
            f"in map_tasks, iterables[{index}] is {checks.shown(iterable)}, which is not iterable. "
            "To give every task the same value, pass itertools.repeat(...) of it."
        )
    iterator: Iterator[Any] = iter(iterable)
    return iterator


def _is_endless(iterator: Iterator[Any]) -> bool:
    """Whether it is known to go on for ever, and so is meant to be cut short."""
    if type(iterator) is itertools.repeat:
        return operator.length_hint(iterator, -1) < 0
    return type(iterator) is itertools.count


def _common_length(iterables: Sequence[Any]) -> int | None:
    """The length of those that have one, so that a difference shows before any work is done."""
    lengths = {}
    for index, iterable in enumerate(iterables):
        with contextlib.suppress(TypeError, OverflowError):
            lengths[len(iterable)] = index
    if len(lengths) > 1:
        least, most = min(lengths), max(lengths)
        raise _unequal(lengths[least], least, lengths[most], most)
    return next(iter(lengths), None)


def _unequal(short: int, least: int, long: int, most: int | str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"in map_tasks, iterables[{short}] has {least} item(s), but iterables[{long}] has {most}. "
        f"To leave out the rest, pass itertools.islice(..., {least}) of the longer one."
    )
