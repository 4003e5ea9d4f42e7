"""How much memory a call takes at most."""

import tracemalloc


def peak_allocation(fn):
    tracemalloc.start()
    try:
        fn()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
