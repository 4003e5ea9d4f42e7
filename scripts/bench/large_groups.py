"""One rank's own work for a collective in a group too large to start here.

The rank is real code, down to the pickles of its packets. Its partners answer at once, so no time
on any network is counted.
"""

import pickle

from parallel_device.mpi.peers.collectives import Collectives
from parallel_device.rules.mesh import Group
from parallel_device.rules.reductions import ALL_REDUCE
from parallel_device.rules.rule import Offer
from parallel_device.runtime.failures import stacks
from parallel_device.runtime.failures.records import CallRecord
from parallel_device.runtime.waits import Waits


class Partners:
    """In place of the network. Each packet comes back, with other members' values in it."""

    rank = 0

    def __init__(self, values):
        self.values = [pickle.dumps([value], 5) for value in values]
        self.answers = []

    def send(self, to, packet):
        *start, known, headers, _ = packet
        values = self.values[known : 2 * known]
        values = values[:1] if values[0] == values[-1] else values
        self.answers.append(pickle.dumps((*start, known, headers, values), 5))


def all_reduce(values):
    """A function that sums these floats as the first of so many ranks."""
    group, partners = Group(list(range(len(values)))), Partners(values)
    collectives, site = Collectives(Waits(None), partners), stacks.caller(0)

    def call():
        offer = Offer(ALL_REDUCE["sum"], None, values[:1], None)
        arrival = collectives.prepare(CallRecord(0, "all_reduce", site), group, offer)
        collectives.post(arrival)
        while partners.answers:
            collectives.hear(pickle.loads(partners.answers.pop()))
        return arrival.outcome()

    assert call() == sum(values)
    return call
