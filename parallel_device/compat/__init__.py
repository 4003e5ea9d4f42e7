"""Existing mpi4py programs, unchanged, on threads, on a simulator or under stress."""

from parallel_device.compat.program import mpi4py_program

__all__ = ["mpi4py_program"]
