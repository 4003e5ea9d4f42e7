"""What must have happened before what. An order of arrivals exists as long as this has no cycle."""

from collections.abc import Iterable, Set


class Event:
    """Something that happens after its `causes`.

    Only an open event can gain causes, and only open ones are ever looked for. `answers` has a bit
    for each watched answer without which it could not have come about.
    """

    __slots__ = ("answers", "causes", "is_open")

    def __init__(self, *causes: "Event", answers: int = 0, is_open: bool = False) -> None:
        self.causes = list(causes)
        self.is_open = is_open
        for cause in causes:
            answers |= cause.answers
        self.answers: int = answers

    def whatever_the_answers(self) -> "Event":
        """A consequence of it that would have come about in some other way without it."""
        event = Event(self)
        event.answers = 0
        return event

    def leads(self) -> Iterable["Event"]:
        """Where to go on looking for open events in its past.

        It keeps the nearest of them in place of its causes, which spares later searches the walk.
        """
        nearest: dict[Event, None] = {}
        seen, pending = {self}, self.causes
        while pending:
            event = pending.pop()
            if event not in seen:
                seen.add(event)
                if event.is_open:
                    nearest[event] = None
                else:
                    pending += event.causes
        self.causes = list(nearest)
        return nearest


def any_precedes(earlier: Set[Event], events: Iterable[Event], skip: Event | None = None) -> bool:
    """Whether any of the open events `earlier` leads to one of `events`, not by way of `skip`."""
    seen, pending = {skip}, list(events) if earlier else []
    while pending:
        event = pending.pop()
        if event not in seen:
            if event in earlier:
                return True
            seen.add(event)
            pending += event.leads()
    return False
