"""Finding the library's modules, so that a new or moved one cannot drop out of the search."""

import functools
import inspect
import re
import sys

import parallel_device.host.map.chunks  # noqa: F401 (it loads all that steps and maps run)

# A module in which threads meet has something to block on, or waits for or completes operations,
# or reads what other threads write in a step or an operation.
_MEETING = re.compile(
    r"\b(?:R?Lock|Condition|SimpleQueue|Gate"
    r"|step\.(?:_lock|complete|wait|stopped|over)\b|call\.wait|class Operation)\b"
)


@functools.cache
def of_the_library():
    packages = ("device_thread", "parallel_device")
    return [module for name, module in sys.modules.items() if name.split(".")[0] in packages]


@functools.cache
def where_threads_meet():
    return [module for module in of_the_library() if _MEETING.search(inspect.getsource(module))]
