"""The helpers that find leaks must not free a leak themselves."""

import gc
import threading
import weakref

import numpy as np

from tests.freeing import eventually, is_freed


def test_an_array_in_a_cycle_is_not_freed(no_collector):
    cycle, freed = [np.ones(1)], threading.Event()
    cycle.append(cycle)
    reference = weakref.ref(cycle[0], lambda _: freed.set())
    del cycle
    assert not is_freed(reference)
    assert not eventually(freed.wait, 0.1)
    gc.collect()
    assert is_freed(reference)
    assert eventually(freed.wait, 0)
