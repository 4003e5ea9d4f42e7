"""The program of each MPI rank."""
