"""What workers take over from the host's process with each step."""

import os
import sys
from types import ModuleType

import numpy as np

from parallel_device.mpi.wire import logs
from parallel_device.mpi.wire.requests import Surroundings
from parallel_device.runtime.failures import notebook, stacks


class Survey:
    """It lasts as long as one job, and belongs to the first request in the sequence."""

    def __init__(self) -> None:
        self._modules = 0  # how many there were when it last looked for new ones
        self._specs: dict[str, object] = {}  # of the user's own; each import makes a new one
        self._reloads: dict[str, int] = {}
        self._look_for_reloads()

    def take(self) -> Surroundings:
        """How things are now."""
        self._look_for_reloads()
        folder, cells = _working_directory(), notebook.cells.copy()
        jax = getattr(sys.modules.get("jax"), "config", None)
        x64 = jax is not None and jax.jax_enable_x64
        return Surroundings(
            sys.path, folder, np.geterr(), x64, logs.settings(), self._reloads.copy(), cells
        )

    def _look_for_reloads(self) -> None:
        for name, spec in self._specs.items():
            if (module := sys.modules.get(name)) is not None and _spec(module) is not spec:
                self._specs[name] = _spec(module)
                self._reloads[name] = self._reloads.get(name, 0) + 1
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            for name, module in sys.modules.copy().items():
                if name not in self._specs and name != "__main__" and _is_users(module):
                    self._specs[name] = _spec(module)


def _spec(module: object) -> object:
    return vars(module).get("__spec__") if type(module) is ModuleType else None


def _is_users(module: object) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return isinstance(file, str) and not stacks.is_installed(file) and not stacks.is_ours(file)


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return None
