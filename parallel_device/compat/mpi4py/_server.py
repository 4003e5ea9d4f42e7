"""The fork server: a process with NumPy loaded, of which each rank begins as a copy.

The host asks for a rank by sending its descriptors. On the one called its lifeline, the server
answers with the process id, and later with the exit status. Once the host closes a lifeline, or
dies, the rank is killed with all that it has started.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
from dataclasses import dataclass

from . import _script
from ._wire import NUMBER

_MOST_DESCRIPTORS = 8


@dataclass
class _Rank:
    pid: int
    lifeline: socket.socket
    alarm: socket.socket  # shared by the ranks of a run, and shut down if one of them crashes
    has_ended: bool = False
    is_released: bool = False  # by the host


def main(control: int) -> None:
    """Serve until the host has gone. In each rank, go on to run the script."""
    _script.PRELOADED.update(sys.modules)
    gc.freeze()  # or each rank's collector would write to all pages, and so copy them
    if descriptors := _Server(socket.socket(fileno=control)).serve():
        _script.run(*descriptors)


class _Server:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._ranks: dict[int, _Rank] = {}  # by the descriptor of the lifeline
        self._signals, self._signalled = socket.socketpair()
        self._signalled.setblocking(False)
        signal.set_wakeup_fd(self._signalled.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        self._poller = select.poll()
        self._poller.register(control, select.POLLIN)
        self._poller.register(self._signals, select.POLLIN)

    def serve(self) -> list[int]:
        """Return in each new rank, with its descriptors."""
        is_open = True
        while is_open or self._ranks:
            descriptor, _ = self._poller.poll()[0]
            if descriptor == self._signals.fileno():
                self._signals.recv(4096)
                self._note_endings()
            elif descriptor in self._ranks:
                self._release(self._ranks[descriptor])
            elif not (received := socket.recv_fds(self._control, 1, _MOST_DESCRIPTORS)[1]):
                self._poller.unregister(self._control)
                is_open = False
                for rank in [rank for rank in self._ranks.values() if not rank.is_released]:
                    self._release(rank)
            elif own := self._fork(*received):
                return own
        os._exit(0)  # there is nothing to save, and the host may be waiting

    def _fork(self, lifeline: int, alarm: int, *own: int) -> list[int]:
        rank = _Rank(os.fork(), socket.socket(fileno=lifeline), socket.socket(fileno=alarm))
        self._ranks[lifeline] = rank
        if not rank.pid:
            self._let_go()
            return list(own)
        os.setpgid(rank.pid, rank.pid)
        for descriptor in own:
            os.close(descriptor)
        self._poller.register(lifeline, select.POLLIN)
        _tell(rank, rank.pid)
        return []

    def _let_go(self) -> None:
        """In a new rank, drop all that is the server's."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in self._control, self._signals, self._signalled:
            each.close()
        for rank in self._ranks.values():
            rank.lifeline.close()
            rank.alarm.close()

    def _note_endings(self) -> None:
        """A rank is not reaped until it is released, so that no stranger can get its id."""
        for rank in [rank for rank in self._ranks.values() if not rank.has_ended]:
            if ending := os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                rank.has_ended, has_crashed = True, ending.si_code != os.CLD_EXITED
                _tell(rank, -ending.si_status if has_crashed else ending.si_status)
                if has_crashed:
                    with contextlib.suppress(OSError):
                        rank.alarm.shutdown(socket.SHUT_WR)
                self._forget_if_over(rank)

    def _release(self, rank: _Rank) -> None:
        self._poller.unregister(rank.lifeline)
        rank.is_released = True
        with contextlib.suppress(OSError):  # nothing is left of its group
            os.killpg(rank.pid, signal.SIGKILL)
        os.kill(rank.pid, signal.SIGKILL)  # it may have left its group
        self._forget_if_over(rank)

    def _forget_if_over(self, rank: _Rank) -> None:
        if rank.has_ended and rank.is_released:
            os.waitpid(rank.pid, 0)
            del self._ranks[rank.lifeline.fileno()]
            rank.lifeline.close()
            rank.alarm.close()


def _tell(rank: _Rank, number: int) -> None:
    with contextlib.suppress(OSError):  # the host has gone
        rank.lifeline.sendall(NUMBER.pack(number))
