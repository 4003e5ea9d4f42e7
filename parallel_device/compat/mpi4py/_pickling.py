"""`MPI.pickle`, which turns the objects of the lowercase methods into bytes."""

import pickle as standard
from collections.abc import Callable
from typing import Any

from ._uncovered import lacks


@lacks("dumps_oob loads_oob")
class Pickle:
    """Scripts call `__init__` again, to put in another pickler such as dill."""

    PROTOCOL: int | None = None
    THRESHOLD = 0

    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[[Any], Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        self._dumps, self._loads = dumps or standard.dumps, loads or standard.loads
        is_default = protocol is None and dumps is None
        self.PROTOCOL = standard.HIGHEST_PROTOCOL if is_default else protocol
        self.THRESHOLD = 1 << 18 if threshold is None else threshold

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self.PROTOCOL is None else self._dumps(obj, self.PROTOCOL)

    def loads(self, data: Any) -> Any:
        return self._loads(data)


pickle = Pickle()
