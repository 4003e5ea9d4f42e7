"""Stand-ins for the locks, threads and clock of the standard library."""

import _thread
import threading
import time
from types import SimpleNamespace

from tests.interleavings import modules
from tests.interleavings.schedule import Thread


def point(ready=None, timeout=None):
    me = threading.current_thread()
    if isinstance(me, Thread) and not me.ended:
        return me.schedule.point(ready, timeout)
    return ready is None or ready()  # a finalizer, after the run


class Lock:
    def __init__(self):
        self._held = False
        threading.current_thread().unshared = self

    def acquire(self, blocking=True, timeout=-1):
        me = threading.current_thread()
        # A finalizer's thread has no such field.
        if getattr(me, "unshared", None) is self:  # a gate being made: nobody can race for it
            me.unshared = None
        elif not blocking or timeout == 0:
            point()
        else:
            point(lambda: not self._held, None if timeout < 0 else timeout)
        was_free, self._held = not self._held, True
        return was_free

    def release(self):
        point()
        if not self._held:
            raise RuntimeError("release unlocked lock")
        self._held = False

    def locked(self):
        point()
        return self._held

    def __enter__(self):
        return self.acquire()

    def __exit__(self, *error):
        self.release()


class RLock(Lock):
    _owner, _depth = None, 0

    def acquire(self, blocking=True, timeout=-1):
        me = threading.current_thread()
        if self._owner is not me and not super().acquire(blocking, timeout):
            return False
        self._owner, self._depth = me, self._depth + 1
        return True

    def release(self):
        if self._owner is not threading.current_thread():
            raise RuntimeError("cannot release un-acquired lock")
        self._depth -= 1
        if not self._depth:
            self._owner = None
            super().release()

    def _is_owned(self):  # for `threading.Condition`
        return self._owner is threading.current_thread()


def monotonic():
    return threading.current_thread().schedule.now


def sleep(seconds):
    assert seconds == 0, "only a poll may sleep, to let the others run"
    threading.current_thread().schedule.give_way()


def _init_condition(self):
    threading.Condition.__init__(self, RLock())


def install(monkeypatch):
    """Swap the stand-ins into the library's modules, however these import the real ones."""
    swaps = {
        id(threading.Lock): Lock,
        id(_thread.allocate_lock): Lock,
        id(threading.RLock): RLock,
        id(_thread.RLock): RLock,
        id(threading.Thread): Thread,
        id(time.monotonic): monotonic,
        id(time.sleep): sleep,
    }
    for module in _thread, threading, time:
        names = {name: swaps.get(id(value), value) for name, value in vars(module).items()}
        swaps[id(module)] = SimpleNamespace(**names)
    for module in modules.of_the_library():
        for key, value in list(vars(module).items()):
            if id(value) in swaps:
                monkeypatch.setattr(module, key, swaps[id(value)])
            elif isinstance(value, type) and threading.Condition in value.__bases__:
                monkeypatch.setattr(value, "__init__", _init_condition)  # nobody waits on one
