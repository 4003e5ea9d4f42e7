"""What a worker does when it fails in a transfer that has been agreed.

MPI cannot take a transfer back. A posted receive would write to freed memory, a posted send would
match a later receive, and the peers would wait for ever. So the job must end.
"""

import os
import sys
import threading
import traceback
from types import TracebackType
from typing import NoReturn

from device_thread.errors import Precedence, brief
from parallel_device.mpi.wire.channel import Channel
from parallel_device.mpi.wire.portable import ErrorRecord, Failure, RemoteCall
from parallel_device.runtime.failures import outcomes, stacks
from parallel_device.runtime.step import Member, this_thread

_NOTE = (
    "This happened in a transfer between workers, which MPI cannot cancel, so the workers are "
    "gone. Call device.restart(), and load a checkpoint."
)


def end_job(channel: Channel, error: BaseException, number: int, member: Member | None) -> NoReturn:
    """Tell the host, which hangs up on all workers. `number` and `member` are the execution's.

    The thread stays here until the process exits, so the traceback keeps MPI's buffers alive.
    """
    try:
        outcomes.add_note(error, _NOTE)
        record = ErrorRecord.of(_with_callers(error, member))
        recent = list(map(RemoteCall, member.recent.copy())) if member else []
        failure = Failure(record, Precedence.OWN, recent=recent)
        channel.send("broken", number, brief(error), failure)
        # Were it to exit now, the host might hear of a lost worker before it heard why.
        threading.Event().wait()
    finally:
        crash()


def crash() -> NoReturn:
    """Print the error that is being handled, if that can be done, and exit."""
    try:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(1)


def _with_callers(error: BaseException, member: Member | None) -> BaseException:
    """Give `error` the traceback that it would have had on its way out through the user's code.

    Any thread may move the data of the device's call. The callers that matter are the device's.
    """
    head = error.__traceback__
    assert head is not None
    caller = head.tb_frame.f_back
    if member is not None and this_thread.member is None:
        caller = stacks.innermost().get(member.thread_id or 0)
    for frame, line in stacks.walk(caller):
        if frame.f_code.co_filename != threading.__file__:
            head = TracebackType(head, frame, frame.f_lasti, line)
    return stacks.trimmed(BaseException.with_traceback(error, head))
