"""What every collective does between checking its options and meeting its group."""

from typing import Any, Protocol

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import trees
from parallel_device.rules.mesh import Group, Over
from parallel_device.rules.rule import Offer, Rule
from parallel_device.runtime.matching import meetings
from parallel_device.runtime.member import Call


class Interceptor(Protocol):
    """Stands in for both halves of a member's collectives. Differentiation installs one."""

    def offer(self, call: "GroupCall", rule: Rule, x: Any, in_place: bool) -> Offer:
        """As `GroupCall.offer`. The leaves need only have a shape and take an index."""

    def meet(self, call: "GroupCall", offer: Offer) -> Any:
        """As `GroupCall.meet`."""


class GroupCall(Call):
    """A call that involves the group `over`: a collective, or a message call."""

    __slots__ = ("group",)

    def __enter__(self) -> "GroupCall":
        member = self.member
        self.record()
        try:
            if member.alone is not None:
                raise member.alone_error(self.name)
            over: Over = self.options["over"]
            self.group: Group = member.step.topology.mesh.group(member.rank, over)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def offer(self, rule: Rule, x: Any, in_place: bool = False, plain: bool = False) -> Offer:
        """This member's side of the collective. `in_place` says that it will get an `out`.

        Here and in `meet`, `plain` goes past the member's interceptor.
        """
        interceptor: Interceptor | None = self.member.interceptor
        if interceptor is not None and not plain:
            return interceptor.offer(self, rule, x, in_place)
        self.rule = rule
        label = self.options["label"]
        if label is not None and type(label) is not str:
            raise InvalidArgumentError(f"label must be a string, not {checks.shown(label)}")
        giver = rule.giver()
        if giver is not None and self.group.ranks[giver] != self.member.rank:
            x = ()
        elif type(x) is np.ndarray and not x.dtype.hasobject:
            return Offer(rule, label, [x], None)
        return Offer(rule, label, *trees.flatten_data(x, "x"))

    def meet(self, offer: Offer, plain: bool = False) -> Any:
        """Wait for the group, and return this member's result."""
        interceptor: Interceptor | None = self.member.interceptor
        if interceptor is not None and not plain:
            return interceptor.meet(self, offer)
        self.checkpoint(offer.leaves)
        return meetings.meet(self, self.group, offer)

    def run(self, rule: Rule, x: Any) -> Any:
        """`offer` and `meet` in one."""
        return self.meet(self.offer(rule, x))
