"""Prints mpi4py's public names: the value of each number, and the parameters of each function."""

import inspect
import json
import sys

from mpi4py import MPI

CLASSES = "Intracomm Cartcomm Group Request Status Op Datatype Message Pickle"
DEFAULTS = {id(MPI.SUM): "SUM", id(MPI.BYTE): "BYTE", id(MPI.INFO_NULL): "None"}
UNCOVERED = getattr(sys.modules.get("mpi4py._uncovered"), "NAMES", {})


def described(owner, name):
    value = getattr(owner, name) if owner is MPI or callable(getattr(owner, name)) else None
    if getattr(value, "__name__", "") == "refuse" or (owner is MPI and name in UNCOVERED):
        return "not covered"
    if inspect.isroutine(value):
        parameters = list(inspect.signature(value).parameters.values())
        is_unbound = owner is not MPI and not hasattr(value, "__self__")
        return [
            [each.name, DEFAULTS.get(id(each.default), repr(each.default))]
            for each in parameters[is_unbound:]
        ]
    return value if type(value) is int and name != "ERRORS_RETURN" else None


owners = {"": MPI} | {f"{name}.": getattr(MPI, name) for name in CLASSES.split()}
names = ((prefix, owner, name) for prefix, owner in owners.items() for name in dir(owner))
print(json.dumps({p + name: described(owner, name) for p, owner, name in names if name[0] != "_"}))
