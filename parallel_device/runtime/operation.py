"""A call that has been posted. Everything that device code can wait for is one."""

from collections.abc import Callable, Collection, Hashable, Set
from typing import Any, ClassVar, Generic, TypeVar

from parallel_device.runtime.failures.records import CallRecord

T = TypeVar("T")
U = TypeVar("U")


class Operation(Generic[T]):
    """A call with its result or its error, once it is done. It belongs to the calling device.

    Whoever ends it sets `result` or `error`, and then has the step `complete` it.
    """

    can_cancel: ClassVar[bool] = False

    def __init__(self, call: CallRecord, match: Any = None) -> None:
        self.call = call
        self.match = match  # what it shares with other devices' operations, such as a meeting
        self.result: Any = None
        self.error: Callable[[], BaseException] | None = None  # makes one: raising changes it
        # Written under the step's lock, and also read without it:
        self.done = False
        self.under_way = False  # it will end whatever siblings do, so a wait for it is no deadlock
        self.work: Callable[[], None] | None = None  # for its device, which clears it unlocked
        self._convert: Callable[[Any], Any] | None = None  # its device's own

    def then(self: "Operation[Any]", convert: Callable[[Any], U]) -> "Operation[U]":
        """Have the result pass through `convert`, once, when its device first asks for it."""
        earlier = self._convert
        self._convert = convert if earlier is None else lambda result: convert(earlier(result))
        return self

    def outcome(self) -> T:
        """Return the result or raise the error of an operation that is done."""
        if self.error is not None:
            __tracebackhide__ = True
            raise self.error()
        if self._convert is not None:
            self.result, self._convert = self._convert(self.result), None
        result: T = self.result
        return result

    def cancel(self) -> bool:
        """Withdraw it if it has not matched, and say whether that worked."""
        return False

    # The step asks the rest, under its lock, of an operation that a device waits for.

    def awaited(self) -> Collection[int]:
        """The ranks that have yet to do their part."""
        return ()

    def party(self) -> Hashable:
        """What it has in common with the other operations that await the same ranks."""
        return self.match or self

    def is_hopeless(self, returned: Set[int]) -> bool:
        """Whether it can never end, now that these ranks have returned."""
        return False

    def hopes(self, returned: Set[int]) -> Collection[int]:
        """Ranks of which one must return before it can become hopeless. The fewer, the better.

        `is_hopeless` is asked again only at their return, so override the two together.
        """
        return ()

    def mismatch(self) -> str | None:
        """The text of a `MismatchError` that explains a hopeless wait better than a deadlock."""
        return None

    def remedy(self) -> str | None:
        """What to do about a deadlock with it in it, if the usual advice does not fit."""
        return None

    def is_in_use(self) -> bool:
        """Whether others work on its buffers, so that its device must wait even after a stop."""
        return False
