"""One run of a scenario, in which one thread moves at a time and every switch is chosen."""

import contextlib
import math
import sys
import threading
from pathlib import Path
from typing import NamedTuple

MAX_POINTS = 100_000
REAL_SECONDS = 30


class Unwind(BaseException):
    """Raised in the threads of a run that has failed, so that they end."""


class Bounds(NamedTuple):
    """Which schedules to try.

    A preemption is a switch away from a thread that could go on, or a timeout that runs out while
    some thread could move. It can come at each use of a lock or thread, and at each line
    of the `watched` files. When a thread blocks or ends, every successor is tried at no cost,
    unless `strict` counts all but the oldest as a preemption too.
    """

    preemptions: int
    watched: frozenset[str] = frozenset()
    strict: bool = False


class Choice(NamedTuple):
    """A point at which more than one thread could move."""

    threads: tuple[int, ...]
    free: int  # the first so many cost nothing, and each of the others is a preemption


class Thread(threading.Thread):
    """A real thread that moves only while it has the turn. Stands in for `threading.Thread`."""

    ended = False

    def start(self):
        self.schedule = threading.current_thread().schedule
        self.launch()
        self.schedule.point()

    def launch(self):
        self.number = len(self.schedule.threads)
        self.ready = None  # while it is blocked, what it waits for
        self.deadline = math.inf
        self.turns = 0  # how often it has been chosen
        self.unshared = None  # a lock that it has made since its last point
        self.turn = threading.Lock()
        self.turn.acquire()
        self.daemon = True
        self.schedule.threads.append(self)
        super().start()

    def run(self):
        self.turn.acquire()
        sys.settrace(self.schedule.on_call if self.schedule.bounds.watched else None)
        try:
            super().run()
        except BaseException as error:
            self.schedule.fail(error)
        sys.settrace(None)
        self.ended = True
        self.schedule.pass_turn(self)

    def join(self, timeout=None):
        self.schedule.point(lambda: self.ended, timeout)

    def is_alive(self):
        return not self.ended

    def can_move(self):
        return not self.ended and (self.ready is None or self.ready())


class DeadlockError(AssertionError):
    """Threads are left, none can move, and none has a timeout."""


class Schedule:
    """One run. Its fields belong to the thread that has the turn.

    `picks` maps the number of a choice to the option to take. At every other choice the running
    thread goes on if it can, and else the oldest that can.
    """

    def __init__(self, picks, bounds, narrate=False):
        self.picks = picks
        self.bounds = bounds
        self.spare = bounds.preemptions
        self.story = [] if narrate else None
        self.choices = []
        self.threads = []
        self.now = 0.0
        self.branching = True
        self.outcome = self.failure = None
        self._points = 0
        self._over = threading.Lock()

    def run(self, scenario):
        def main():
            self.outcome = scenario()

        first = Thread(target=main, name="main")
        first.schedule = self
        first.launch()
        self._over.acquire()
        first.turn.release()
        if not self._over.acquire(timeout=REAL_SECONDS):
            raise RuntimeError(f"a thread is blocked on something with no stand-in\n{self._map()}")
        for thread in self.threads:
            threading.Thread.join(thread)
        return self

    def point(self, ready=None, timeout=None):
        """Let others move, until `ready()` if it is given. Return False if time ran out."""
        me = threading.current_thread()
        self._points += 1
        if self._points > MAX_POINTS:
            self.fail(AssertionError(f"still running after {MAX_POINTS} points\n{self._map()}"))
            raise Unwind
        me.unshared = None
        if not (self.spare and self.branching) and (ready is None or ready()):
            return True
        me.ready = ready
        if timeout is not None and timeout < threading.TIMEOUT_MAX:
            me.deadline = self.now + timeout
        self.pass_turn(me)
        deadline, me.ready, me.deadline = me.deadline, None, math.inf
        if ready is None or ready():
            return True
        if deadline == math.inf:
            raise Unwind
        self.now = max(self.now, deadline)
        return False

    def give_way(self):
        """Let each thread that can move have a turn. To go on sooner is a preemption.

        So a loop that polls is finite under every schedule, unless what it looks for never comes.
        """
        me = threading.current_thread()
        owed = [(t, t.turns) for t in self.threads if t is not me and t.can_move()]
        self.point(lambda: all(t.turns > turns or not t.can_move() for t, turns in owed), 0)

    def pass_turn(self, me):
        chosen = self._choose(me)
        if chosen is None:
            self._over.release()
            return
        chosen.turns += 1
        if self.story is not None and self.failure is None:
            self._narrate(me, chosen)
        if chosen is not me:
            ended = me.ended
            chosen.turn.release()
            if not ended:
                me.turn.acquire()

    def fail(self, error):
        if self.failure is None:
            self.failure = error

    def on_call(self, frame, event, argument):
        if self.spare and self.branching and frame.f_code.co_filename in self.bounds.watched:
            return self._on_line
        return None

    def _on_line(self, frame, event, argument):
        if event == "line" and self.spare and self.branching and self.failure is None:
            self.point()
        return self._on_line

    def _choose(self, me):
        able, timed, stuck = [], [], []
        for thread in self.threads:
            if thread.ended:
                continue
            if thread.ready is None or thread.ready():
                able.insert(0 if thread is me else len(able), thread)
            else:
                (stuck if thread.deadline == math.inf else timed).append(thread)
        # Time may pass at any moment, but it is a preemption if somebody could have moved.
        options = able + sorted(timed, key=lambda thread: thread.deadline) if timed else able
        if not options:
            if stuck and self.failure is None:
                self.failure = DeadlockError(f"no thread can move\n{self._map()}")
            return stuck[0] if stuck else None
        free = len(able) if able and able[0] is not me and not self.bounds.strict else 1
        options = options if self.spare else options[:free]
        if len(options) == 1 or not self.branching or self.failure is not None:
            return options[0]
        pick = self.picks.get(len(self.choices), 0)
        self.choices.append(Choice(tuple([thread.number for thread in options]), free))
        self.spare -= pick >= free
        return options[pick % len(options)]  # the explorer reports a pick that no longer fits

    def _narrate(self, me, chosen):
        if chosen is not me:
            state = "is preempted" if me.ready is None or me.ready() else "blocks"
            self.story.append(f"{me.name} " + ("ends" if me.ended else f"{state} {_place(me)}"))
        if chosen.ready is not None and not chosen.ready():
            self.story.append(f"{chosen.name} runs out of time")

    def _map(self):
        return "\n".join(f"  {t.name} is {_place(t)}" for t in self.threads if not t.ended)


def _place(thread):
    """The innermost lines of a thread, apart from those of the search itself."""
    frame, lines = sys._current_frames().get(thread.ident), []
    while frame is not None and len(lines) < 3:
        name = Path(frame.f_code.co_filename).name
        if name not in ("schedule.py", "primitives.py", "threading.py"):
            lines.append(f"{name}:{frame.f_lineno} in {frame.f_code.co_name}")
        frame = frame.f_back
    return f"at {' < '.join(lines)}"


@contextlib.contextmanager
def unsearched():
    """Take one schedule through this block. A deadlock in it still fails the run."""
    schedule = threading.current_thread().schedule
    schedule.branching = False
    yield
    # The others go on until they block, so that what follows begins from rest.
    others = [thread for thread in schedule.threads if thread is not threading.current_thread()]
    schedule.point(lambda: not any(thread.can_move() for thread in others))
    schedule.branching = True
