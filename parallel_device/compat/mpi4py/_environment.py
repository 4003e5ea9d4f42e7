"""Starting and ending MPI, and what a rank can ask about its surroundings."""

import threading
from dataclasses import dataclass

from . import _options, rc
from ._constants import SUBVERSION, THREAD_MULTIPLE, THREAD_SERIALIZED, VERSION, error
from ._link import link


@dataclass
class _State:
    """MPI lets only one thread start it and end it."""

    main_thread: int | None = None  # once it is initialized
    level: int = THREAD_SERIALIZED
    is_finalized: bool = False


_state = _State()


def on_import() -> None:
    """Read the options, and initialize unless they say not to."""
    _options.read()
    if rc.initialize:
        Init_thread(_options.THREAD_LEVELS.index(rc.thread_level) if rc.threads else 0)


def require_running() -> None:
    """Refuse a call before `Init` or after `Finalize`."""
    if _state.main_thread is None or _state.is_finalized:
        when = "after MPI.Finalize()" if _state.is_finalized else "before MPI.Init()"
        raise error("ERR_OTHER", f"this call comes {when}.")


def Init() -> None:
    Init_thread(0)


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    """A device makes one call at a time, so the most is THREAD_SERIALIZED."""
    if _state.main_thread is not None:
        raise error(
            "ERR_OTHER",
            "MPI is initialized already. Set mpi4py.rc.initialize = False before importing MPI.",
        )
    _state.main_thread, _state.level = threading.get_ident(), min(required, THREAD_SERIALIZED)
    return _state.level


def Finalize() -> None:
    """As in common MPIs, it returns once all ranks have called it or have ended."""
    require_running()
    link.ask("finalize", call="Finalize()")
    _state.is_finalized = True


def Is_initialized() -> bool:
    return _state.main_thread is not None


def Is_finalized() -> bool:
    return _state.is_finalized


def Query_thread() -> int:
    return _state.level


def Is_thread_main() -> bool:
    return threading.get_ident() == _state.main_thread


def Get_version() -> tuple[int, int]:
    return VERSION, SUBVERSION


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "parallel-device", tuple(map(int, link.job["version"].split(".")[:3]))


def Get_library_version() -> str:
    return f"parallel-device {link.job['version']}"


def Get_processor_name() -> str:
    name: str = link.job["processor"]
    return name
