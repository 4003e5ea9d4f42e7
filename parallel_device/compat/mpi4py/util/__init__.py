"""The utilities of mpi4py that are covered."""
