"""What every collective does between checking its options and meeting its group."""

from typing import Any

import numpy as np

from device_thread import checks
from device_thread.errors import InvalidArgumentError
from parallel_device.rules import trees
from parallel_device.rules.mesh import Group, Over
from parallel_device.rules.rule import Offer, Rule
from parallel_device.runtime import rendezvous
from parallel_device.runtime.member import Call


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

    def offer(self, rule: Rule, x: Any) -> Offer:
        """This member's side of the collective."""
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

    def meet(self, offer: Offer) -> Any:
        """Wait for the group, and return this member's result."""
        self.checkpoint(offer.leaves)
        return rendezvous.meet(self, self.group, offer)

    def run(self, rule: Rule, x: Any) -> Any:
        """`offer` and `meet` in one."""
        return self.meet(self.offer(rule, x))
