"""The device code that makes one rank's calls for it."""

import itertools
import threading
from typing import Any

from device_thread.errors import Cancelled, DeadlockError, FailedPreconditionError, MismatchError
from parallel_device.compat import calls, errors
from parallel_device.compat.mpi4py._wire import SELF, WORLD, Place, Post
from parallel_device.compat.process import Process
from parallel_device.compat.standards import Standards
from parallel_device.rules.mesh import Group
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.frames import site_at
from parallel_device.runtime.failures.records import Alias
from parallel_device.runtime.step import Member
from parallel_device.spmd import context, messages, operations


class Agent:
    """A rank's request is a verb, which is the name of a method here, and that one's arguments.

    It belongs to its device while a step runs, and else to the host.
    """

    def __init__(self, process: Process, job: dict[str, Any], standards: Standards) -> None:
        self.process = process
        self.has_imported_mpi = True  # assumed, unless the rank says otherwise as it ends
        self.has_started_requests = False
        self.is_cleaning_up = False  # the script has raised, and its exit handlers are running
        self.exit_text = ""  # where and why it has called `sys.exit`
        self._standards = standards
        self._answer: Any = job  # what the rank is waiting for
        self._cpu_time = 0.0
        # By number, each communicator with what follows a call's text, such as " on COMM_SELF".
        self._comms: dict[int, tuple[Group, str]] = {}
        self._numbers = itertools.count()
        self._started: dict[int, tuple[operations.Operation[Any], calls.Prepared, Alias]] = {}
        # The sends that the script will not wait for, and whether each uses the attached buffer.
        self._detached: dict[int, bool] = {}
        self._is_finalizing = False

    def serve(self, member: Member) -> None:
        """Run the rank until it ends or calls `Finalize`."""
        self._member, step, self._is_finalizing = member, member.step, False
        self._comms[WORLD] = step.topology.mesh.everyone, ""
        self._comms[SELF] = Group([member.rank], SELF), " on COMM_SELF"
        step.leftovers = self._standards.leftovers
        step.clock.measure_with(member.rank, lambda: self._cpu_time)
        stacks.stand_ins[threading.get_ident()] = self._stack
        try:
            while not self._is_finalizing and self._serve_one():
                pass
            for number in self._detached:
                member.alias = self._started[number][2]
                self.wait([number])
            self._detached.clear()
        finally:
            del stacks.stand_ins[threading.get_ident()], self._member
            self._started.clear()

    def _serve_one(self) -> bool:
        """Let the rank go on to its next request, and do that. Say whether it had one."""
        process, member = self.process, self._member
        process.send(self._answer)
        self._answer, request = None, process.receive()
        if request is None:
            if process.status is None or process.status < 0:  # the host looks for crashes
                raise Cancelled
            return False
        verb, arguments, self._text, place, self._cpu_time, threads = request
        member.alias = self._alias = Alias(
            self._text.partition("(")[0], self._text, place and site_at(*place), calls.ADVICE
        )
        try:
            self._answer = getattr(self, verb)(*arguments)
        except Exception as error:
            if not self.is_cleaning_up:
                errors.located(error, process.stack())
            if threads > 1 and isinstance(error, DeadlockError):
                error.add_note(
                    f"{self._label} has other threads. If one of them was to end this wait by a "
                    "call of its own, the program needs THREAD_MULTIPLE, which is not covered."
                )
            raise
        return True

    def _stack(self) -> stacks.Stack:
        return tuple(site_at(*place) for place in self.process.stack())

    # Calls

    def perform(self, comm: int, posts: list[Post]) -> Any:
        """Make the calls together, and give the result of the last."""
        others = self.start(comm, posts[:-1]) if len(posts) > 1 else []
        prepared = calls.prepare(*posts[-1], self._on(comm), self._text)
        result = prepared.call()
        if others:
            self.wait(others)
        return prepared.answer(result)

    def start(self, comm: int, posts: list[Post]) -> list[int]:
        """Start the calls, and give a number for each."""
        self.has_started_requests = True
        numbers = [next(self._numbers) for _ in posts]
        for number, post in zip(numbers, posts, strict=True):
            prepared = calls.prepare(*post, self._on(comm), self._text)
            self._started[number] = operations.start(prepared.call), prepared, self._alias
        return numbers

    def wait(self, numbers: list[int]) -> list[Any]:
        """Wait for all of them, and give their results."""
        started = map(self._started.pop, numbers)
        return [prepared.answer(operation.wait()) for operation, prepared, _ in started]

    def wait_any(self, numbers: list[int]) -> tuple[int, Any]:
        """Wait for one of them, and give its number and its result."""
        number = numbers[operations.wait_any([self._started[each][0] for each in numbers])]
        return number, self.wait([number])[0]

    def test(self, number: int) -> list[Any]:
        """A list of its result, which is empty if it has none yet."""
        return self.wait([number]) if self._started[number][0].done() else []

    def cancel(self, number: int) -> bool:
        """Withdraw it, if that can be done."""
        is_withdrawn = self._started[number][0].cancel()
        if is_withdrawn:
            del self._started[number]
        return is_withdrawn

    def detach(self, number: int, is_buffered: bool) -> None:
        """Wait for it only at the end, or in `flush` if it uses the attached buffer."""
        self._detached[number] = is_buffered

    def flush(self) -> None:
        """Wait for the sends that use the attached buffer."""
        self.wait([number for number, is_buffered in self._detached.items() if is_buffered])
        self._detached = {number: False for number in self._detached if number in self._started}

    def probe(self, comm: int, block: bool, options: dict[str, Any]) -> tuple[Any, ...] | None:
        """The source, tag and size of a message, if there is one."""
        over: Any = self._on(comm)
        found = messages.probe(**calls.pattern(**options), over=over, block=block)
        return found and tuple(found)

    def now(self) -> float:
        """The device's clock."""
        return context.now()

    def sleep(self, seconds: float) -> None:
        """Let so much of the device's time pass."""
        context.sleep(seconds)

    # Communicators

    def join(self, comm: int, identity: int, ranks: tuple[int, ...]) -> None:
        """Get to know a new one."""
        words = f" on the {self._alias.name} of {stacks.show(self._alias.site)}"
        self._comms[comm] = Group(list(ranks), identity), words

    def free(self, comm: int) -> None:
        """Forget one."""
        del self._comms[comm]

    def _on(self, comm: int) -> Group:
        """A communicator's group. The calls that follow are shown with its words."""
        group, words = self._comms[comm]
        if words:
            self._member.alias = self._alias = self._alias._replace(text=self._text + words)
        return group

    # Mistakes that only the rank can see

    def complain(self, text: str) -> None:
        """It has broken a rule that common MPIs do not check."""
        where = f"On {self._label}, at {stacks.show(self._alias.site)}"
        self._standards.breach(MismatchError(text), where)

    def touched(self, call: str, site: Place | None, how: str) -> None:
        """It has touched a buffer of an open request."""
        text = (
            f"a buffer of {call}, which started at {stacks.show_place(site)}, was {how} at "
            f"{stacks.show(self._alias.site)}. MPI may use it until the request ends. Wait for the "
            "request first, or give it a buffer of its own."
        )
        self._standards.note_loan(text)
        raise FailedPreconditionError(text)

    # Endings

    def finalize(self) -> None:
        """End the step. The rank has its answer in the next one."""
        self._is_finalizing = True

    def exit(self, stack: list[Place], message: str | None) -> None:
        """It is leaving with a status other than 0."""
        own = [place for place in stack if not stacks.is_ours(place[0])]
        self.exit_text = f" at {stacks.show_place(own[-1])}" + (f": {message}" if message else "")

    def goodbye(self, has_imported_mpi: bool) -> None:
        """Its script has ended. Like every request, this tells its CPU time."""
        self.has_imported_mpi = has_imported_mpi

    def abort(self, code: int, cause: dict[str, Any] | None) -> None:
        """It has called `Abort`, perhaps while it handled an exception."""
        text = f"{self._label} called {self._text} at {stacks.show(self._alias.site)}"
        error = errors.located(errors.RankExit(code % 256 or 1, text), self.process.stack())
        error.__cause__ = None if cause is None else errors.rebuilt(cause)
        raise error

    def fail(self, record: dict[str, Any]) -> None:
        """Its script has raised."""
        self.is_cleaning_up = True
        self.process.send(None)
        raise errors.rebuilt(record)

    @property
    def _label(self) -> str:
        return self._member.step.topology.labels[self._member.rank]
