"""Holding a step's questions until no device can run, and then having one answered."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence, Set
from typing import Any

from device_thread.errors import Cancelled, MismatchError
from parallel_device.rules.mesh import Group
from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.matching.mailboxes import Receive
from parallel_device.runtime.matching.matcher import LocalMatcher
from parallel_device.runtime.matching.messages import AnyTag, Message, Tag
from parallel_device.runtime.matching.transport import Transport
from parallel_device.runtime.observer import Observer
from parallel_device.runtime.operation import Operation
from parallel_device.runtime.step import Step
from parallel_device.stress.controller import Controller
from parallel_device.stress.delivery.events import Event
from parallel_device.stress.delivery.knowledge import Knowledge, Started
from parallel_device.stress.delivery.mail import Held, Mail
from parallel_device.stress.delivery.questions import Matching, Poll, Question
from parallel_device.stress.trial import MISS, Asked

__tracebackhide__ = True  # pytest shows the user's call instead

_MAX_HOLD = 1000  # switching points for which devices that keep running can hold anything up


class _Receive(Receive):
    """One that the mailboxes hear of only when it has its message."""

    withdraw: Callable[["_Receive"], bool]

    def cancel(self) -> bool:
        return self.withdraw(self)

    def is_hopeless(self, returned: Set[int]) -> bool:
        # One from its own device is hopeless at once, but like a return, it must not end the step.
        return bool(returned) and super().is_hopeless(returned)


class LateReferee(Observer):
    """The `Referee` and the `Matcher` of one step. Whoever has the turn uses it.

    `misses` is `Trial.misses`. `pause(rank)` takes the turn from the calling device until
    `resume(rank)` or a stop.
    """

    def __init__(
        self,
        step: Step,
        transport: Transport,
        controller: Controller,
        misses: int,
        pause: Callable[[int], None],
        resume: Callable[[int], None],
    ) -> None:
        self._step = step
        self._controller = controller
        self._pause, self._resume = pause, resume
        self._has_buffers = transport.buffer_messages > 0
        self._matcher = LocalMatcher(step, transport)
        self._mail = Mail(self._matcher.mailboxes)
        self._knowledge = Knowledge(step, misses, controller.loops)
        self._asked: Counter[int] = Counter()  # questions, by rank
        self._bits = (1 << place for place in itertools.count())
        self._unanswered: dict[Receive, Matching] = {}
        # The questions that may have options, oldest first. Receives from one source come before
        # the others, which then have all the more to choose from.
        self._sourced: dict[Question, None] = {}
        self._racy: dict[Question, None] = {}
        self._has_answered = False
        self._ending: list[int] = []  # the ranks that are about to return or fail
        self._points = 0  # switching points so far
        self._answered_at = 0  # as of the latest answer, or the latest time with no question
        self._failed_at: int | None = None
        # While the mailboxes hand over a message:
        self._match: Event | None = None
        self.receiver: int | None = None

    def act(self) -> bool:
        """No device can run. Change that, and return whether there was a way."""
        if self._ask(at_rest=True) or self._let_end():
            return True
        for question in self._racy:
            if question.is_waiting and question.may_miss():
                self._settle(question, MISS)
                return True
        return False

    def note_point(self) -> None:
        """A device is at a switching point. It may be in a loop that only an answer can end."""
        self._points += 1
        if self._step.stopped or not (self._sourced or self._racy):
            self._answered_at = self._points
        elif self._points - self._answered_at > _MAX_HOLD:
            self._ask(at_rest=False)
        if self._failed_at is not None and self._points - self._failed_at > _MAX_HOLD:
            self._controller.has_hurried_failure |= self._let_end()

    # As a matcher

    def meet(self, call: CallRecord, group: Group, offer: Offer) -> Operation[Any]:
        """Post one member's side of a collective."""
        self._knowledge.note_progress(call.rank)
        return self._matcher.meet(call, group, offer)

    def send(self, message: Message) -> Operation[None]:
        """Post a message."""
        knowledge, source = self._knowledge, message.source
        knowledge.note_progress(source)
        send, sent = self._matcher.send(message), knowledge.latest[source]
        arrival = self._mail.add_message(message, sent)
        if message.to == source:  # it crosses no network
            arrival.become_known()
            knowledge.learn(source, arrival)
        for pattern in self._mail.patterns(message):
            knowledge.note_rival(pattern.watched & ~pattern.offered.get(source, 0), sent)
        self._review(self._mail.receives(message))
        return send

    def receive(
        self, call: CallRecord, group: Group, source: int | None, tag: Tag | AnyTag, takes: bool
    ) -> Operation[Message]:
        """Hold a receive or a probe."""
        receive = _Receive(call, self._matcher.mailboxes, group, source, tag, takes)
        receive.withdraw = self._withdraw
        held = self._mail.add_receive(receive, group, self._knowledge.latest[call.rank])
        if call.started:
            self._knowledge.started[call].held = held
        self._unanswered[receive] = Matching(self._name(call), held, self._mail, self._knowledge)
        if len(held.pattern.open) == 1:
            self._review([held])
        return receive

    def unread_by(self, rank: int) -> MismatchError | None:
        """The error for the messages that a device left behind when it returned, if it left any."""
        return self._matcher.unread_by(rank)

    def close(self) -> None:
        """The step is over. Let go of all that never matched."""
        self._matcher.close()
        self._mail.close()
        for holder in self._unanswered, self._sourced, self._racy, self._knowledge.started:
            holder.clear()

    # As a referee

    def is_done(self, call: CallRecord, operation: Operation[Any]) -> bool:
        """What `done` says."""
        if operation.call not in self._knowledge.started:
            return self._step.would_end(operation)
        poll = self._poll(call, [operation])
        poll.allow_miss(call, operation.call)
        return self._await_answer(poll) != MISS

    def first_done(self, call: CallRecord, operations: Sequence[Operation[Any]]) -> Operation[Any]:
        """Which of these `wait_any` gives, once a wait for one of them would end."""
        if len(operations) == 1:
            self._knowledge.notice(operations[0].call)
            return operations[0]
        return operations[self._await_answer(self._poll(call, operations))]

    # As an observer

    def on_checkpoint(self, call: CallRecord, leaves: list[Any] | None) -> None:
        if call.started:
            self._knowledge.started[call] = Started(self._knowledge.latest[call.rank])

    def on_complete(self, operations: Sequence[Operation[Any]]) -> None:
        knowledge, calls = self._knowledge, [operation.call for operation in operations]
        if calls[0].rule is not None:
            event = Event(*map(self._posted, calls))
        elif self._match is not None:
            event = self._match
        else:  # a send that fits its buffer, or a wait for another `ParallelDevice`
            knowledge.started.pop(calls[0], None)
            return
        for call in calls:
            # A send that has waited for room in its buffer could have had it from another match.
            needed_room = call.name == "send" and self._has_buffers
            needed_room = needed_room and not call.options.get("synchronous")
            knowledge.end(call, event.whatever_the_answers() if needed_room else event)

    def on_call_end(self, call: CallRecord, error: BaseException | None) -> None:
        knowledge = self._knowledge
        if error is not None:
            self._hold_ending(call.rank, error)
        elif call.awaits in knowledge.started and call.name != "done":
            held = knowledge.started[call.awaits].held
            if call.name != "cancel":
                knowledge.notice(call.awaits)
            elif held is not None:  # the cancel failed, but an earlier one could have succeeded
                knowledge.note_rival(held.bit, knowledge.latest[call.rank])
                knowledge.notice(call.awaits)

    def on_return(self, rank: int, error: BaseException | None) -> None:
        self._knowledge.note_progress(rank)
        self._hold_ending(rank, error)

    # Asking

    def _name(self, call: CallRecord) -> Asked:
        self._asked[call.rank] += 1
        return Asked(self._controller.steps - 1, call.rank, self._asked[call.rank] - 1)

    def _posted(self, call: CallRecord) -> Event:
        started = self._knowledge.started.get(call)
        return started.posted if started else self._knowledge.latest[call.rank]

    def _poll(self, call: CallRecord, operations: Sequence[Operation[Any]]) -> Poll:
        name, would_end = self._name(call), self._step.would_end
        return Poll(name, call, self._mail, self._knowledge, operations, would_end)

    def _withdraw(self, receive: Receive) -> bool:
        question = self._unanswered.get(receive)
        if question is None:
            return False
        question.allow_miss(receive.call, question.held.pattern)
        self._sourced.pop(question, None)
        return self._await_answer(question) == MISS

    def _await_answer(self, question: Question) -> int:
        self._racy[question] = None
        self._pause(question.call.rank)
        if question.answer is None:
            raise Cancelled
        return question.answer

    def _review(self, receives: Sequence[Held]) -> None:
        """See whether these receives, each the oldest of its pattern, have messages to choose."""
        for held in receives:
            receive, question = held.receive, self._unanswered.get(held.receive)
            if question is None:  # the match of an earlier one has led to its own
                continue
            if not self._matcher.mailboxes.has_candidate(receive):
                if not question.may_be_withdrawn:
                    self._dismiss(question)
                continue
            has_source = receive.source is not None and not question.may_be_withdrawn
            is_forced = has_source and receive.takes and not receive.call.started
            if is_forced and (source := next(question.options(), None)) is not None:
                self._give(question, source, 0)
            else:
                (self._sourced if has_source else self._racy)[question] = None
                self._step.expect(receive.call.rank, held.number)  # so it is not deadlocked

    def _dismiss(self, question: Matching) -> None:
        self._sourced.pop(question, None)
        self._racy.pop(question, None)
        self._step.stop_expecting(question.call.rank, question.held.number)

    # Answering

    def _ask(self, at_rest: bool) -> bool:
        self._answered_at = self._points
        choice = self._controller.answer(itertools.chain(self._sourced, self._racy), at_rest)
        if choice is not None:
            self._settle(*choice)
        return choice is not None

    def _settle(self, question: Question, answer: int) -> None:
        self._has_answered = True
        bit = next(self._bits) if question.is_watched else 0
        if isinstance(question, Matching):
            self._give(question, answer, bit)
        else:
            del self._racy[question]
            question.settle(answer, bit)
            self._resume(question.call.rank)

    def _give(self, question: Matching, answer: int, bit: int) -> None:
        """Hand a receive the message of the sender `answer`, or withdraw it."""
        knowledge, held, receive = self._knowledge, question.held, question.held.receive
        call, others = receive.call, []
        question.settle(answer, bit)
        del self._unanswered[receive]
        if answer == MISS:
            self._mail.end(held, knowledge.learn(call.rank, bit=bit))
            knowledge.started.pop(call, None)
        else:
            arrival = question.heads[answer]
            message = self._mail.take(held, arrival)
            if not call.started:
                arrival.become_known()
            self._match, self.receiver = Event(arrival, held.posted, answers=bit), call.rank
            self._matcher.mailboxes.give(receive, message)
            self._match = self.receiver = None
            others = self._mail.receives(message)
        if question.may_be_withdrawn:
            knowledge.notice(call)
            self._resume(call.rank)
        self._review([*itertools.islice(held.pattern.open, 1), *others])
        self._dismiss(question)  # last, or its device could seem deadlocked for a moment

    # Ending

    def _hold_ending(self, rank: int, error: BaseException | None) -> None:
        """A return or a failure may stop the step, and hide the rivals of an answer."""
        if (self._has_answered or error is None) and not self._step.stopped:
            if error is not None and self._failed_at is None:
                self._failed_at = self._points
            self._ending.append(rank)
            self._pause(rank)

    def _let_end(self) -> bool:
        ranks, self._ending = self._ending, []
        for rank in ranks:
            self._resume(rank)
        return bool(ranks)
