"""What ranks do among themselves: agree on calls, and move data. It is the only user of MPI."""
