"""Whether reference counts alone free an object, on either build of Python.

Without the GIL, an object belongs to the thread that made it. If another thread drops the last
reference, the object may wait until its owner next runs Python code, or until a collection. An idle
device runs none, and a step to wake it could overwrite the very reference that a test looks for.
"""

import gc
import sysconfig
import threading

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
ROUNDS = 64  # freeing one object can make the next wait: an error and its frames take about 16

_freezing = threading.Lock()  # or one caller would thaw the cycles while another collects


def free_what_waits():
    """Free the objects that wait for their owners, and no cycle: the collector skips the frozen."""
    with _freezing:
        gc.freeze()
        try:
            gc.collect()
        finally:
            gc.unfreeze()


def is_freed(reference):
    """Whether the target of a weak reference is gone. With the GIL, it must have gone already."""
    for _ in range(ROUNDS if FREE_THREADED else 0):
        if reference() is None:
            break
        free_what_waits()
    return reference() is None


def objects_in_cycles():
    """How many objects only the collector can free."""
    for _ in range(ROUNDS if FREE_THREADED else 0):
        free_what_waits()
    return gc.collect()


def eventually(wait, seconds):
    """`wait(seconds)`, for something that follows once other threads have let go of an object."""
    if not FREE_THREADED:
        return wait(seconds)
    # Nothing announces that an object has begun to wait. The pauses grow, and add up to `seconds`.
    weights = [1.1**number for number in range(ROUNDS)]
    for weight in weights:
        if wait(seconds * weight / sum(weights)):
            return True
        free_what_waits()
    return wait(0)


def ends(thread):
    """Whether a thread ends within ten seconds, as that of a dropped device must."""
    # `threading.enumerate` lists threads that are still starting, which cannot be joined yet.
    assert thread._started.wait(10)
    return eventually(lambda seconds: thread.join(seconds) or not thread.is_alive(), 10)
