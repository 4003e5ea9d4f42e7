"""`MPI.Message`: what a matched probe has taken, until it is received."""

from typing import Any

from . import _buffers, _messages
from ._constants import ANY_SOURCE, ANY_TAG
from ._handles import Handle, predefine
from ._plans import Finish, Plan
from ._requests import Request, Started
from ._status import Status


class Message(Handle[tuple[Any, ...]], error_class="ERR_REQUEST"):
    @classmethod
    def Probe(
        cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        return comm.Mprobe(source, tag, status)

    @classmethod
    def Iprobe(
        cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Any:
        return comm.Improbe(source, tag, status)

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        self.Irecv(buf).Wait(status)

    def recv(self, status: Status | None = None) -> Any:
        return self.irecv().wait(status)

    def Irecv(self, buf: Any) -> Request:
        is_empty = self._state is _messages.NO_MESSAGE
        blocks = [] if is_empty else [_buffers.one(buf, writes=True)]
        return self._hand_over(_messages.into_buffer(blocks))

    def irecv(self) -> Request:
        return self._hand_over(_messages.as_object(None))

    def _hand_over(self, finish: Finish) -> Request:
        message = self._state
        if self is not _NO_PROC:
            self._held = None
        plan = Plan("", [], lambda _, status, call: finish(message, status, call))
        return Request._of(Started(plan, None, "Message.Recv"))

    probe, iprobe = Probe, Iprobe


predefine("MESSAGE_NULL", Message())
_NO_PROC = predefine("MESSAGE_NO_PROC", Message._of(_messages.NO_MESSAGE))
