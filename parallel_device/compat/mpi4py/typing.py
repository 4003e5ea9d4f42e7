"""mpi4py's names for annotations, which mean nothing at run time."""

from typing import Any

Aint = Count = Offset = int
Bottom = InPlace = Buffer = TypeSpec = SupportsBuffer = SupportsCAI = SupportsDLPack = Any
BufSpec = BufSpecB = BufSpecV = BufSpecW = TargetSpec = Any
