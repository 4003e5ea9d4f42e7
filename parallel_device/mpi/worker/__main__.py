"""The program of each MPI rank: connect to the host, and do as it says until it hangs up."""

import gc
import os
import signal

from parallel_device.mpi.worker import breakage, joining, store
from parallel_device.mpi.worker.worker import Worker

_FREE_SECONDS = 2.0
_FINALIZE_SECONDS = 1.0


def main() -> None:
    """Be one device. No thread, however stuck, keeps the process from exiting afterwards."""
    from mpi4py import MPI  # importing it starts MPI

    try:
        worker = Worker(joining.join(MPI.COMM_WORLD), MPI)
        worker.serve()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # no thread could end what follows
        signal.setitimer(signal.ITIMER_REAL, _FREE_SECONDS)
        store.held.clear()  # so that a file that `create` has opened is written out
        gc.collect()
        if not worker.executions:
            # This waits for the other ranks, which may be gone.
            signal.setitimer(signal.ITIMER_REAL, _FINALIZE_SECONDS)
            worker.progress.finish()
            MPI.Finalize()
    except BaseException:
        breakage.crash()
    os._exit(0)


if __name__ == "__main__":
    main()
