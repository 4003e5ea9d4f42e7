"""What must have happened before what. An order of arrivals exists as long as this has no cycle."""

from collections.abc import Iterable, Set


class Event:
    """Something that happens after its `causes`.

    `answers` has a bit for each watched answer without which it could not have come about.
    """

    __slots__ = ("answers", "causes")

    def __init__(self, *causes: "Event", answers: int = 0) -> None:
        self.causes = list(causes)
        for cause in causes:
            answers |= cause.answers
        self.answers: int = answers

    @property
    def is_open(self) -> bool:
        """Whether a later answer may ask that it be put off."""
        return False

    def all_causes(self) -> Iterable["Event"]:
        """Its causes, and those that it has for the time being."""
        return self.causes


def any_precedes(earlier: Set[Event], events: Iterable[Event], skip: Event | None = None) -> bool:
    """Whether any of the open events `earlier` leads to one of `events`, not by way of `skip`."""
    if not earlier:
        return False
    seen: set[Event] = set()
    pending, is_settled = list(events), True
    while pending:
        event = pending.pop()
        is_settled = is_settled and not event.is_open
        if event is skip or event in seen:
            continue
        if event in earlier:
            return True
        seen.add(event)
        pending += event.all_causes()
    if is_settled:  # no search will ever find anything there, so spare them the walk
        for event in seen:
            event.causes.clear()
    return False
