"""How strictly a run holds its program to the MPI standard."""

import warnings
from typing import TYPE_CHECKING

from device_thread.errors import MismatchError
from parallel_device.host.device import ParallelDevice
from parallel_device.runtime.failures import stacks

if TYPE_CHECKING:  # `run` starts sooner without the stress runner
    from parallel_device.stress.observations import Observations

_MOST_WARNINGS = 10


class Standards:
    """Under stress, a breach fails the run. Elsewhere it is a warning, as common MPIs allow it."""

    def __init__(self, device: ParallelDevice) -> None:
        self.are_strict = device._backend.is_under_stress
        self.leftovers: list[MismatchError] | None = None if self.are_strict else []
        self._seen: Observations | None = getattr(device, "seen", None)  # in a search
        self._warnings: dict[str, str] = {}  # the first for each place. Each use is atomic

    def breach(self, error: MismatchError, where: str) -> None:
        """From device code, raise `error` or keep it for `warn`."""
        if self.are_strict:
            raise error
        self._warnings.setdefault(where, f"{where}: {error}")

    def note_loan(self, text: str) -> None:
        """Have a search count the error with this text as a shared write."""
        if self._seen is not None:
            self._seen.writes.note_loan(text)

    def warn(self, *more: str) -> None:
        """When the run is over, give its warnings."""
        texts = [*more, *self._warnings.values(), *dict.fromkeys(map(str, self.leftovers or ()))]
        if len(texts) > _MOST_WARNINGS:
            texts[_MOST_WARNINGS:] = [f"there are {len(texts) - _MOST_WARNINGS} more warnings"]
        for text in texts:
            if self._seen is not None:
                self._seen.warnings.append(text)
            else:
                warnings.warn(text, RuntimeWarning, stacklevel=stacks.warning_level())
