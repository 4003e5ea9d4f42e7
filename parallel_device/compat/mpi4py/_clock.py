"""A rank's time, which on a simulator is its device's."""

import threading
import time
from dataclasses import dataclass

from ._link import link

_LEAST_TICK, _MOST_TICK = 1e-6, 0.01
_really_sleep = time.sleep


@dataclass
class _State:
    """Unguarded: threads that race only change how much is added."""

    last_time: float = 0.0  # the device's clock at the latest `Wtime`
    stalled: float = 0.0  # how much `Wtime` has added since that clock last moved
    added: float = 0.0  # and how much in all


_state = _State()


def Wtime() -> float:
    """The device's clock, if it is simulated.

    That may stand still, where a real one never does. So each reading then adds a little, and
    more as they go on, or a loop that waits for a time would never end.
    """
    if not link.is_simulated:
        return time.perf_counter()
    now: float = link.ask("now", call="Wtime()") if link.is_free else _state.last_time
    if now == _state.last_time:
        tick = min(max(_LEAST_TICK, _state.stalled / 10), _MOST_TICK)
        _state.stalled += tick
        _state.added += tick
    else:
        _state.last_time, _state.stalled = now, 0.0
    return now + _state.added


def Wtick() -> float:
    return 1e-9


def sleep(seconds: float, /) -> None:
    """A simulated rank's `time.sleep`. Between polls it must let the other ranks run."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (link.has_missed and link.is_free and is_main and seconds > 0):
        _really_sleep(seconds)
        return
    link.has_missed = False
    if link.is_strict:  # schedules ignore the clock, and a device that moves it keeps its turn
        _state.added += seconds
    else:
        link.ask("sleep", float(seconds), call="sleep()")
