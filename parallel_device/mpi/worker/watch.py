"""Telling the host of a rank that gets nowhere. While calls come and go, it hears nothing."""

from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TypeAlias

from parallel_device.mpi.wire.reports import Report
from parallel_device.mpi.worker.rank_step import RankStep

# It looks ever less often as a step goes on, and reports on the second look that finds no change.
_FIRST_SECONDS, _GROWTH, _LONGEST_SECONDS = 0.015, 1.25, 0.25

_Watched: TypeAlias = tuple[RankStep, Callable[[Report], object]]


class Watch:
    """`run` is for a thread of its own."""

    def __init__(self) -> None:
        self._steps: SimpleQueue[_Watched] = SimpleQueue()

    def follow(self, step: RankStep, tell: Callable[[Report], object]) -> None:
        """Watch a step until it is over, or the next begins."""
        self._steps.put((step, tell))

    def run(self) -> None:
        """Watch each step in turn."""
        following = None
        while True:
            following = self._watch(*(following or self._steps.get()))

    def _watch(self, step: RankStep, tell: Callable[[Report], object]) -> _Watched | None:
        seconds, last_events, last_call, reported = _FIRST_SECONDS, None, None, None
        while (peers := step.peers) is not None and not step.stopped:
            try:
                return self._steps.get(timeout=seconds)
            except Empty:
                seconds = min(seconds * _GROWTH, _LONGEST_SECONDS)
            peers.catch_up()
            with peers.progress as network:  # so the wait gets no result while we hold it
                events, call = network.events, step.blocked_call
            # A device may be stuck although packets keep coming.
            is_still = events == last_events or (call is not None and call is last_call)
            if is_still and (call or peers.depends_on_others()) and reported != (events, call):
                reported = events, call
                tell(step.report())
            last_events, last_call = events, call
        return None
