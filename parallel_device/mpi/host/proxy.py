"""A host thread that stands in for one worker's device, and ends in the host's step as that does.

So the choice among errors is the same code as on threads.
"""

import warnings
from functools import partial
from typing import Any

from device_thread.errors import Cancelled
from parallel_device.mpi.host.job import Conversation
from parallel_device.mpi.host.remote_step import RemoteStep
from parallel_device.mpi.host.shipping import Cargo
from parallel_device.mpi.wire import portable
from parallel_device.mpi.wire.handles import Handle
from parallel_device.mpi.wire.packing import Packed, unpack
from parallel_device.mpi.wire.portable import Failure
from parallel_device.mpi.wire.requests import Answer, RunRequest, Shipment, Surroundings
from parallel_device.rules import trees
from parallel_device.runtime.failures import outcomes
from parallel_device.runtime.step import Member
from parallel_device.runtime.tracing.tracer import tracer_of


class Proxy:
    """One execution, on the host."""

    def __init__(self, member: Member, remote: RemoteStep, surroundings: Surroundings) -> None:
        self._member = member
        self._remote = remote
        self._surroundings = surroundings
        self._uploads: list[Handle] = []
        self.initialized = False

    def call(self, initializer: Cargo | None, task: Cargo | None, chunk: Cargo | None) -> Any:
        """Have the worker run its task, on a chunk if any. Return or raise what it does."""
        member, remote, step = self._member, self._remote, self._member.step
        with remote.job.conversation(member.rank) as worker:
            request = self._request(*map(self._ship, (initializer, task, chunk)))
            began = step.clock.now(member.rank)
            worker.say("run", request)
            token = step.on_stop(partial(remote.stop, worker))
            if token is None:
                remote.stop(worker)
            try:
                answer = self._serve(worker)
            except BaseException:
                remote.stop(worker)  # the step stops only once the callback is gone
                raise
            finally:
                step.remove_on_stop(token)
        if (tracer := tracer_of(step)) is not None and not member.abandoned:
            tracer.add_remote(member.rank, answer.events, began)
        value = None if answer.result is None else self._adopt(answer.result, request.keeps_result)
        if (failure := answer.failure) is not None:
            self._fail(failure)
            if member.error is not None and answer.warnings:  # they may well give the cause
                outcomes.add_note(member.error, f"Also, {' '.join(answer.warnings)}")
            if member.error is not None and not (failure.caught and chunk is None):
                raise member.error
            if member.error is None and (failure.cancelled_in or answer.result is None):
                raise Cancelled
            return value
        for handle in self._uploads:
            handle.is_there = True
        member.recent.extend(answer.recent)
        self._warn(answer.warnings)
        if chunk is None:
            remote.note_return(member.rank, answer.report)
        return value

    def _ship(self, cargo: Cargo | None) -> Shipment | None:
        if cargo is None:
            return None
        shipment, uploads = cargo.shipment(self._member.rank)
        self._uploads += uploads
        return shipment

    def _request(self, *shipments: Shipment | None) -> RunRequest:
        member, remote, step = self._member, self._remote, self._member.step
        initializer, task, more_args = shipments
        return RunRequest(
            history=remote.histories[member.rank],
            freed=remote.job.take_freed(member.rank),
            surroundings=self._surroundings,
            step_id=step.id,
            origin=portable.site(step.origin),
            restriction=member.restriction,
            keeps_result=step.keeps_results and more_args is None,
            traced=tracer_of(step) is not None,
            initializer=initializer,
            task=task,
            more_args=more_args,
        )

    def _serve(self, worker: Conversation) -> Answer:
        while True:
            kind, *content = worker.hear()
            if kind == "done":
                answer: Answer = content[0]
                return answer
            if kind == "broken":
                self._remote.job.lose_transfer(worker.rank, content[0])
                return Answer(None, content[1])
            if kind == "waiting":
                self._remote.note_waiting(worker, content[0])
            elif kind == "stack":
                self._remote.stacks[worker.rank] = content[0]
            elif kind == "failed":
                self._fail(content[0])
            elif kind == "initialized":
                self.initialized = True

    def _fail(self, failure: Failure) -> None:
        self._remote.note_agreed(failure.agreed)
        failure.apply(self._member)

    def _warn(self, texts: list[str]) -> None:
        origin = self._member.step.origin
        file, line = (origin[0].co_filename, origin[1]) if origin else ("<host>", 0)
        for text in filter(self._remote.is_new_warning, texts):
            warnings.warn_explicit(
                text, RuntimeWarning, file, line, registry=self._remote.job.warned
            )

    def _adopt(self, result: Packed, has_handles: bool) -> Any:
        value = unpack(result)
        if has_handles:
            for leaf in trees.flatten(value)[0]:
                if type(leaf) is Handle:
                    leaf.job = self._remote.job
        return value
