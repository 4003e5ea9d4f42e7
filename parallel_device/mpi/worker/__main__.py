"""The program of each MPI rank: connect to the host, and do as it says until it hangs up."""

import os
import signal

from parallel_device.mpi.worker import breakage, joining
from parallel_device.mpi.worker.worker import Worker

_FINALIZE_SECONDS = 1.0


def main() -> None:
    """Be one device. No thread, however stuck, keeps the process from exiting afterwards."""
    from mpi4py import MPI  # importing it starts MPI

    try:
        worker = Worker(joining.join(MPI.COMM_WORLD), MPI)
        worker.serve()
        if not worker.executions:
            # This waits for the other ranks, which may be gone. No thread could end it.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, _FINALIZE_SECONDS)
            worker.progress.finish()
            MPI.Finalize()
    except BaseException:
        breakage.crash()
    os._exit(0)


if __name__ == "__main__":
    main()
