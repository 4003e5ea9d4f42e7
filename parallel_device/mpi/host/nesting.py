"""Noticing that a launcher has started the host itself, as in `mpiexec -n 2 python script.py`."""

import os
import shlex
import sys

# A variable that marks a launcher's processes, the one that counts them, and the launcher.
# Slurm comes last, since mpiexec may use srun. Neither sbatch nor salloc makes a step.
_SIGNS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "mpiexec"),
    ("MPI_LOCALRANKID", "PMI_SIZE", "mpiexec"),
    ("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "srun"),
)


def problem() -> str | None:
    """What is wrong and what to run instead, if this process is one of several copies."""
    for mark, counter, launcher in _SIGNS:
        copies = os.environ.get(counter, "")
        if mark in os.environ and copies.isdecimal() and int(copies) > 1:
            if launcher == "srun" and "SLURM_PTY_PORT" in os.environ:
                return None  # of the shells of `srun --pty bash`, only one takes commands
            where = ", in the batch script or under salloc" if launcher == "srun" else ""
            return (
                f"{launcher} has started {copies} copies of this program, and each starts MPI "
                f"workers of its own. Run it once, without {launcher}{where}:\n"
                f"  {shlex.join(sys.orig_argv)}"
            )
    return None
