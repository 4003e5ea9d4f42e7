"""Logging through loguru, without importing it, which would take longer than all the rest.

Nobody can enable our logs without importing loguru, so until then there is nothing to do.
"""

import copy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Both are written during imports alone, in single steps.
_packages: list[str] = []  # to be disabled when loguru arrives
_logger: Any = None


def disable(package: str) -> None:
    """Disable a package's logs now, or else at the end of loguru's import, before any `enable`."""
    _packages.append(package)
    if "loguru" in sys.modules:
        _adopt_loguru()


def enable(*packages: str) -> None:
    """Do what a user does to see these packages' logs."""
    _adopt_loguru()
    for package in packages:
        _logger.enable(package)


def log(level: str, message: str, *args: object) -> None:
    """`logger.log`, in the name of the caller."""
    if _logger is not None:
        _logger.opt(depth=1).log(level, message, *args)


def _adopt_loguru() -> None:
    global _logger
    from loguru import logger

    while _packages:
        logger.disable(_packages.pop())
    _logger = logger


class _Lookout:
    """Has the other finders find loguru, and adopts it once it has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "loguru":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, found), None)
        if spec is not None and (loader := spec.loader) is not None:

            def load_and_adopt(module: ModuleType) -> None:
                loader.exec_module(module)
                _adopt_loguru()

            patched: Any = copy.copy(loader)  # a loader may serve other modules too
            patched.exec_module, spec.loader = load_and_adopt, patched
        return spec


if "loguru" not in sys.modules:
    sys.meta_path.insert(0, _Lookout())
