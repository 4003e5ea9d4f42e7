"""What a leaf of `like` asks of a loaded one: its kind of array, and strictly also its form."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from device_thread import checks
from device_thread.errors import FailedPreconditionError, InvalidArgumentError, brief
from parallel_device.host.checkpoint import encodings, outline
from parallel_device.host.checkpoint.manifest import Record
from parallel_device.host.core import Core
from parallel_device.host.tensors.layout import Shape
from parallel_device.host.tensors.tensor import ParallelTensor
from parallel_device.host.tensors.variable import Variable
from parallel_device.rules import foreign
from parallel_device.rules.foreign import Library
from parallel_device.rules.leaves import SCALARS

# A Python scalar has no width, so it goes with every dtype of its kind.
_KINDS = {
    "int": "u?int",
    "float": "b?float",
    "complex": "complex",
    "str": ".U|StringDType",
    "bytes": ".[SV]|object",
}
_AS_NUMPY = "To get NumPy arrays instead, put one in like: like=np.empty(0) stands for all."


class Form(NamedTuple):
    """A value without its data. Dtypes go by name, which torch and NumPy have in common."""

    dtype: str  # or the type of a Python scalar
    shapes: Sequence[Shape]  # one for each rank, or one for all

    def __str__(self) -> str:
        distinct = dict.fromkeys(self.shapes)
        if len(distinct) > 1:
            return f"{self.dtype} with the shapes {checks.shown(self.shapes)} by rank"
        return f"{self.dtype} of shape {self.shapes[0]}" if self.shapes[0] else self.dtype


def library_for(record: Record, model: Any, where: str) -> Library | None:
    """Whose array a stored one becomes: that of `model` if it is an array, and else its own.

    It is tried on an empty one, so that a load fails before it has read anything.
    """
    if record.kind == "scalar" or isinstance(model, np.ndarray | np.generic):
        library = None
    elif type(model) is ParallelTensor:
        library = model._library
    else:
        library = foreign.library_of(model) or record.library
    try:
        empty = encodings.decode(np.ndarray(0, record.components[0].dtype), record.encoding)
        if library is None or library.view(library.wrap(empty)).dtype == empty.dtype:
            return library
        problem = "JAX would cut it to 32 bits. Set JAX_ENABLE_X64=1 in the environment."
    except foreign.ForeignArrayError as refusal:
        raise FailedPreconditionError(f"in load, state{where} {refusal}") from None
    except ImportError as error:
        problem = f"importing it failed ({brief(error)}). Install it."
    except (AttributeError, RuntimeError, TypeError, ValueError):
        problem = f"that cannot have the dtype {dtype_of(record)}."
    assert library is not None
    raise FailedPreconditionError(
        f"in load, state{where} would be a {library.noun}, but {problem} {_AS_NUMPY}"
    )


def dtype_of(record: Record) -> str:
    """The name of the dtype with which a stored leaf is loaded."""
    if record.encoding is None:
        return str(record.components[0].dtype)
    return str(encodings.TEXT.get(record.encoding, record.encoding))


def form_of(core: Core, model: Any, where: str) -> Form:
    """The form that a leaf of `like` requires. None of its data is touched."""
    if type(model) in SCALARS:
        return Form(type(model).__name__, [()])
    if isinstance(model, ParallelTensor | Variable) and model._core is not core:
        raise InvalidArgumentError(
            f"in load, like{where} belongs to another ParallelDevice, {model.device!r}, so its "
            "shapes say nothing of this one's. Make it on this device, or give a whole array."
        )
    if type(model) is ParallelTensor:
        return Form(str(model.dtype), [part.shape for part in model._components])
    if not (hasattr(model, "dtype") and hasattr(model, "shape")):
        raise InvalidArgumentError(
            f"in load, like{where} is {checks.shown(model)}, which has no shape and dtype for "
            "strict=True to require. Give an array there, or None to require nothing."
        )
    return Form(str(model.dtype).removeprefix("torch."), [tuple(model.shape)])


def require(wanted: Form, found: Form | outline.Node, where: str, hint: str = "") -> None:
    """Refuse a stored leaf, plain value or container that is not what `like` has in its place."""
    if type(found) in SCALARS:
        found = Form(type(found).__name__, [()])
    if not (isinstance(found, Form) and _agree(wanted, found)):
        shown = found if isinstance(found, Form | None) else outline.describe(found)
        raise InvalidArgumentError(
            f"in load, like{where} is {wanted}, but the checkpoint gives {shown}. {hint}"
            "Make like the same, or put None there to require nothing."
        )


def _agree(a: Form, b: Form) -> bool:
    if len(a.shapes) == len(b.shapes):
        fits = list(a.shapes) == list(b.shapes)
    else:
        fits = set(a.shapes) == set(b.shapes)
    return fits and (a.dtype == b.dtype or _is_kind(a.dtype, b.dtype) or _is_kind(b.dtype, a.dtype))


def _is_kind(scalar: str, dtype: str) -> bool:
    return scalar in _KINDS and re.match(_KINDS[scalar], dtype) is not None
