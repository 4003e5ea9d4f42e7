"""How strictly a run holds its program to the MPI standard."""

import re
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from device_thread.errors import MismatchError
from parallel_device.host.device import ParallelDevice
from parallel_device.runtime.failures import stacks

if TYPE_CHECKING:  # `run` starts sooner without the stress runner
    from parallel_device.stress.observations import Observations

_MOST_WARNINGS = 10
_ASSUMPTIONS = (
    "for an MPI in which no rank leaves a collective before all have entered it",
    "for an MPI in which a receive from any source takes the message that a probe has just seen",
    "if no rank reads a buffer that an open request will fill",
)


class Standards:
    """Under stress, a breach fails the run. Elsewhere it is a warning, as common MPIs allow it."""

    def __init__(self, device: ParallelDevice) -> None:
        self.are_strict = device._backend.is_under_stress
        self.leftovers: list[str] | None = None if self.are_strict else []
        self._seen: Observations | None = getattr(device, "_seen", None)  # in a search
        self._warnings: dict[str, str] = {}  # the first for each place. Each use is atomic
        # Runs are compared with the plain one, so an early read shows only if that has no poison.
        self.poisons = self.are_strict
        if self._seen is not None:
            self.poisons = self._seen.trial != self._seen.trial.plain()
            self._seen.assumptions = _ASSUMPTIONS

    def breach(self, error: MismatchError, where: str) -> None:
        """From device code, raise `error` or keep it for `warn`."""
        if self.are_strict:
            raise error
        self._warnings.setdefault(where, f"{where}: {error}")

    def note_loan(self, text: str) -> None:
        """Have a search count the error with this text as a shared write."""
        if self._seen is not None:
            self._seen.writes.note_loan(text)

    def remark(self, text: str) -> None:
        """Keep a warning that is no breach."""
        self._warnings[text] = text

    def look_for_poison(self, lines: Iterable[str]) -> None:
        """Explain a NaN in the output that may be of our making."""
        if self.poisons and any(re.search(r"\bnan\b", line) for line in lines):
            self.remark(
                "the program has printed nan. Under stress, that is what a buffer holds until its "
                "request has ended. Look for a read that comes before the wait."
            )

    def warn(self) -> None:
        """When the run is over, give its warnings."""
        texts = [*self._warnings.values(), *dict.fromkeys(self.leftovers or ())]
        if len(texts) > _MOST_WARNINGS:
            texts[_MOST_WARNINGS:] = [f"there are {len(texts) - _MOST_WARNINGS} more warnings"]
        for text in texts:
            if self._seen is not None:
                self._seen.warnings.append(text)
            else:
                warnings.warn(text, RuntimeWarning, stacklevel=stacks.warning_level())
