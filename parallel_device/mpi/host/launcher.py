"""The launcher's process, and what it says."""

import contextlib
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable

from device_thread.errors import UnavailableError
from parallel_device.mpi.invitation import COMPLAINT
from parallel_device.mpi.wire.threads import spawn

_EXIT_SECONDS = 2.0
_SHOWN_LINES = 12  # at each end of the output
_KEPT_LINES = 200  # at its start, in which to look for a cause


class Launcher:
    """The launcher's process. What it and compiled code print goes to standard error."""

    def __init__(
        self, command: list[str], variables: dict[str, str], on_failure: Callable[[], object]
    ) -> None:
        try:
            # In a session of its own, so that Ctrl-C reaches the host alone.
            self._process = subprocess.Popen(
                command,
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise UnavailableError(f"cannot run the launcher {command[0]}: {error}") from None
        self.echo = False  # whether its output is passed on, besides being kept
        # Only the pump changes these three, and each read of one is atomic.
        self.complaint: str | None = None  # the first, of a rank that could not join
        self._head: list[str] = []
        self._tail: deque[str] = deque(maxlen=_SHOWN_LINES)
        self._pump = spawn(self._pass_output_on, on_failure)
        self._reaper = spawn(self._reap, on_failure)

    def tell(self, text: str) -> None:
        """Write to its standard input, which it passes on to rank 0."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as stdin:
            stdin.write(text.encode() + b"\n")

    def lines(self) -> list[str]:
        """Its output so far, without the middle if there is much."""
        return [*self._head, *self._tail.copy()]

    def last_words(self) -> str:
        """Its exit status and both ends of its output, for a message."""
        status = self._process.returncode
        ended = "" if status is None else f" exited with status {status}"
        lines = self.lines()
        if len(lines) > 2 * _SHOWN_LINES:
            lines[_SHOWN_LINES:-_SHOWN_LINES] = ["..."]
        output = "".join(f"\n  {line}" for line in lines)
        return f"The launcher{ended or ' is running'}" + (f", and said:{output}" if output else ".")

    def end(self, patience: float) -> None:
        """Give it so long to exit, and then end it and the workers."""
        self._reaper.join(patience)
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._reaper.is_alive():
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, number)
                self._reaper.join(_EXIT_SECONDS)
        self._pump.join(_EXIT_SECONDS)

    def _reap(self, on_exit: Callable[[], object]) -> None:
        self._process.wait()
        on_exit()

    def _pass_output_on(self, on_complaint: Callable[[], object]) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for data in output:
                line = data.decode(errors="replace")
                self._keep(line.replace("\0", "").rstrip()[:200])
                if self.complaint is None and COMPLAINT in line:
                    self.complaint = line.partition(COMPLAINT)[2].strip()
                    on_complaint()  # srun would go on waiting for the other ranks
                if self.echo:
                    with contextlib.suppress(Exception):
                        sys.stderr.write(line)

    def _keep(self, line: str) -> None:
        # Rules, and what every rank repeats, would crowd out the reason.
        if line.strip(" =-") and line not in self._head and line not in self._tail:
            (self._head if len(self._head) < _KEPT_LINES else self._tail).append(line)
