"""The buffer that `Bsend` needs. Devices keep their own copies, so only its size counts."""

from typing import Any

from ._constants import BSEND_OVERHEAD, error
from ._datatypes import BYTE
from ._link import link
from ._memory import take_in

_attached: list[Any] = []  # one at most


def Alloc_mem(size: int, info: None = None) -> memoryview:
    return memoryview(bytearray(size))


def Free_mem(mem: memoryview) -> None:
    """It goes with its last reference."""


def Attach_buffer(buf: Any) -> None:
    if _attached:
        raise error("ERR_BUFFER", "one is attached already. Call MPI.Detach_buffer() first.")
    take_in(buf, BYTE, writes=True)
    _attached.append(buf)


def Detach_buffer() -> Any:
    link.ask("flush", call="Detach_buffer()")
    return _attached.pop() if _attached else None


def require_room(size: int) -> None:
    """Refuse a message that would not fit even by itself."""
    room = sum(len(take_in(buffer, BYTE, writes=True)[0]) for buffer in _attached)
    if size + BSEND_OVERHEAD > room:
        raise error(
            "ERR_BUFFER",
            f"a buffered send needs {size + BSEND_OVERHEAD:,} bytes, and {room:,} are attached. "
            "Give MPI.Attach_buffer more.",
        )
