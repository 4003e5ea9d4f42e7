"""What every collective and message call does between checking its options and being posted."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from numpy import ndarray

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import trees
from parallel_device.rules.leaves import SIMPLE
from parallel_device.rules.mesh import Group, Over
from parallel_device.rules.rule import Offer, Rule
from parallel_device.rules.stand_ins import StandIn
from parallel_device.runtime.call import Call
from parallel_device.runtime.matching.matcher import Matcher
from parallel_device.runtime.operation import Operation


class Interceptor(ABC):
    """Stands in for both halves of a device's collectives, while it is among its features."""

    @abstractmethod
    def offer(self, call: "GroupCall", rule: Rule, x: Any, in_place: bool) -> Offer:
        """As `GroupCall.offer`. The leaves need only have a shape and take an index."""

    @abstractmethod
    def meet(self, call: "GroupCall", offer: Offer) -> Operation[Any]:
        """As `GroupCall.meet`."""


class GroupCall(Call):
    """A call that involves a group: a collective, or a message call. It begins with `join`."""

    group: Group
    matcher: Matcher

    def join(self, over: Over, label: str | None = None, *, recorded: bool = True) -> Group:
        """Find the group that `over` means. Polls are not `recorded`: there are too many."""
        member, step = self.member, self.member.step
        self.over, self.label = over, label
        if recorded:
            self.record()
        if member.restriction is not None:
            raise member.restriction.refusal(self.name)
        self.matcher = step.matcher or step.open_matcher()
        mesh = step.topology.mesh
        group = self.group = mesh.everyone if over is None else mesh.group(member.rank, over)
        return group

    def offer(self, rule: Rule, x: Any, in_place: bool = False, plain: bool = False) -> Offer:
        """This member's side of the collective. `in_place` says that it will get an `out`.

        Here and in `meet`, `plain` goes past the member's interceptor.
        """
        interceptor: Interceptor | None = self.member.features.get(Interceptor)
        if interceptor is not None and not plain:
            return interceptor.offer(self, rule, x, in_place)
        self.rule, label = rule, self.label
        if label is not None and type(label) is not str:
            raise InvalidArgumentError(f"label must be a string, not {checks.shown(label)}")
        leaves, structure, restorers = trees.take_apart(x, "x", rule.takes_objects)
        offer = Offer(rule, label, leaves, structure)
        if restorers:
            offer.restorers = restorers
            if rule.giver() is not None:  # the others cannot tell from their own `x`
                offer.own = restorers
        return offer

    def meet(self, offer: Offer, plain: bool = False) -> Operation[Any]:
        """Post the offer."""
        interceptor: Interceptor | None = self.member.features.get(Interceptor)
        if interceptor is not None and not plain:
            return interceptor.meet(self, offer)
        self.checkpoint(offer.leaves)
        if self.started:
            for observer in self.member.step.observers:
                observer.on_lend(self, offer)
        operation = self.matcher.meet(self, self.group, offer)
        if offer.rule.has_root and offer.rule.giver() is not None:
            return operation.then(lambda result: trees.restored(result, offer.reply))
        if offer.restorers:
            return operation.then(partial(trees.restored, restorers=offer.restorers))
        return operation

    def post(self, rule: Rule, x: Any) -> Operation[Any]:
        """`offer` and `meet` in one. Where only one member gives, the others' `x` is ignored."""
        member, kind = self.member, type(x)
        step = member.step
        if rule.has_root:
            if (giver := rule.giver()) is not None and self.group.ranks[giver] != self.rank:
                x = ()
        elif (
            (
                kind in SIMPLE
                or (not x.dtype.hasobject if kind is ndarray else isinstance(x, StandIn))
            )
            and self.label is None
            and Interceptor not in member.features
            and not (self.started and step.observers)  # `meet` tells them of the loan
        ):  # one leaf, with nothing to check
            self.rule, leaves = rule, [x]
            if step.observers or step.stopped or step.cancellation:  # or it does nothing
                self.checkpoint(leaves)
            return self.matcher.meet(self, self.group, Offer(rule, None, leaves, None))
        return self.meet(self.offer(rule, x))
