"""The names of mpi4py that are not covered. Each raises `NotImplementedError` when it is used."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_CLASSES = """Distgraphcomm Errhandler File Graphcomm Grequest Info Intercomm Prequest Session Win
    BufferAutomaticType buffer memory"""
_FUNCTIONS = """Add_error_class Add_error_code Add_error_string Aint_add Aint_diff
    Close_port Flush_buffer Get_abi_fortran_info Get_abi_info
    Get_abi_version Get_address Get_hw_resource_info Iflush_buffer Lookup_name Open_port Pcontrol
    Publish_name Register_datarep Remove_error_class Remove_error_code Remove_error_string
    Unpublish_name _addressof _comm_lock _comm_lock_table _handleof _sizeof"""
# These are only ever arguments of such calls, and the error should name the call.
_CONSTANTS = """BUFFER_AUTOMATIC COMM_TYPE_HW_GUIDED COMM_TYPE_HW_UNGUIDED COMM_TYPE_RESOURCE_GUIDED
    DISPLACEMENT_CURRENT DISP_CUR DISTRIBUTE_BLOCK DISTRIBUTE_CYCLIC DISTRIBUTE_DFLT_DARG
    DISTRIBUTE_NONE ERRHANDLER_NULL ERRORS_ABORT ERRORS_ARE_FATAL FILE_NULL INFO_ENV LOCK_EXCLUSIVE
    LOCK_SHARED MODE_APPEND MODE_CREATE MODE_DELETE_ON_CLOSE MODE_EXCL MODE_NOCHECK MODE_NOPRECEDE
    MODE_NOPUT MODE_NOSTORE MODE_NOSUCCEED MODE_RDONLY MODE_RDWR MODE_SEQUENTIAL MODE_UNIQUE_OPEN
    MODE_WRONLY ORDER_C ORDER_F ORDER_FORTRAN ROOT SEEK_CUR SEEK_END SEEK_SET SESSION_NULL
    TYPECLASS_COMPLEX TYPECLASS_INTEGER TYPECLASS_LOGICAL TYPECLASS_REAL UNWEIGHTED WEIGHTS_EMPTY
    WIN_NULL APPNUM IO KEYVAL_INVALID LASTUSEDCODE UNIVERSE_SIZE WTIME_IS_GLOBAL"""
_MODULES = "bench futures run __main__ util.pkl5 util.pool util.sync"

HANDLES = "f2py fromhandle fromint handle py2f toint"
"""What C libraries would need of any object."""
ATTRIBUTES = "Create_keyval Delete_attr Free_keyval Set_attr"
_PROPERTIES = frozenset(("combiner", "contents", "envelope", "handle", "info"))


def refusal(what: str) -> NotImplementedError:
    """The error for `what`."""
    return NotImplementedError(
        f"{what} is not covered by parallel-device's mpi4py. Run this program under mpiexec, or "
        "keep to what docs/mpi4py.md lists."
    )


def refusing(name: str) -> Callable[..., NoReturn]:
    """A function or a method that raises."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise refusal(name)

    return refuse


def lacks(*lists: str) -> Callable[[type[T]], type[T]]:
    """A decorator that gives a class these members, each of which raises."""

    def decorate(kind: type[T]) -> type[T]:
        for name in " ".join(lists).split():
            refuse = refusing(f"MPI.{kind.__name__}.{name}")
            setattr(kind, name, property(refuse) if name in _PROPERTIES else refuse)
        return kind

    return decorate


class _Absent(type):
    """A class that can stand in annotations and in `isinstance`, and do nothing else."""

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise refusal(f"MPI.{cls.__name__}")

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return refusing(f"MPI.{cls.__name__}.{name}")


NAMES = {
    **{name: _Absent(name, (), {}) for name in _CLASSES.split()},
    **{name: refusing(f"MPI.{name}") for name in _FUNCTIONS.split()},
    **{name: number for number, name in enumerate(_CONSTANTS.split(), -1000)},
}
"""Those of the module `MPI`."""


def missing(name: str) -> NoReturn:
    """The `__getattr__` of the module `MPI`, for the constants that only uncovered calls give."""
    if name.startswith(("COMBINER_", "ERR_", "F_", "MAX_", "WIN_")):
        raise refusal(f"MPI.{name}")
    raise AttributeError(f"module 'mpi4py.MPI' has no attribute {name!r}")


class Modules:
    """An entry of `sys.meta_path`, which refuses modules."""

    _names = frozenset(f"mpi4py.{name}" for name in _MODULES.split())

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._names:
            raise refusal(name)
