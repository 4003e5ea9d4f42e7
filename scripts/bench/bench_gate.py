"""The native gate beside the Python gate. It is worth its C only if it saves a quarter."""

from functools import partial

from harness import race, versus
from serving import served

SMALL = "Empty step", "Empty step, 8 devices", "All-reduce, 4 B", "All-reduce, 4 B, 8 devices"
OTHERS = "All-reduce, 1 MiB", "Send and receive", "Simulated all-reduce, 64 devices"


def rows():
    with (
        served(PARALLEL_DEVICE_GATE="native") as native,
        served(PARALLEL_DEVICE_GATE="python") as python,
    ):
        for name in *SMALL, *OTHERS:
            times = race({"ours": partial(native, name), "Python gate": partial(python, name)}, 21)
            yield versus(name, times, "Python gate", (">=", 4 / 3) if name in SMALL else None)
