"""`mpi4py.MPI`. The other modules are loaded before the ranks are forked, and this one after."""

# ruff: noqa: F401

from . import _constants, _environment, _handles, _uncovered
from ._attached import Alloc_mem, Attach_buffer, Detach_buffer, Free_mem
from ._clock import Wtick, Wtime
from ._comms import Cartcomm, Comm, Intracomm, Topocomm
from ._constants import Error as Exception
from ._constants import Get_error_class, Get_error_string
from ._datatypes import TYPEDICT as _typedict
from ._datatypes import Datatype
from ._environment import (
    Finalize,
    Get_library_version,
    Get_processor_name,
    Get_version,
    Init,
    Init_thread,
    Is_finalized,
    Is_initialized,
    Is_thread_main,
    Query_thread,
    get_vendor,
)
from ._grids import Compute_dims
from ._groups import Group
from ._matched import Message
from ._operators import Op
from ._pickling import Pickle, pickle
from ._requests import Request
from ._status import Status

globals().update(_constants.NAMES | _handles.PREDEFINED | _uncovered.NAMES)
__getattr__ = _uncovered.missing
_environment.on_import()
