"""Seeded programs. All ranks draw the same calls, and save their results in the folder argv[1]."""

import json
import random
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

SEEDS, CALLS = range(12), 25


class Program:
    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.comms = [MPI.COMM_WORLD, MPI.COMM_WORLD.Dup()]
        self.open = []  # requests, each with its buffers
        self.results = []

    def run(self):
        kinds = self.messages, self.moving, self.reducing, self.objects, self.split, self.finish
        for _ in range(CALLS):
            kind, place = self.draw.choice(kinds), self.draw.randrange(len(self.comms))
            # What a call draws depends on its communicator's size, so it has its own generator.
            self.own = random.Random(self.draw.random())
            self.comm, self.dtype = self.comms[place], self.own.choice("hilBfdD")
            kind()
        self.finish()
        return self.results

    def data(self, length):
        values = np.arange(length) * self.own.randrange(1, 4) + MPI.COMM_WORLD.rank
        return (values % 3).astype(self.dtype)

    def make(self, name, *arguments, shown):
        if self.own.random() < 0.5:
            getattr(self.comm, name)(*arguments)
            self.results.append([name, repr(shown)])
        else:
            self.open.append((getattr(self.comm, "I" + name.lower())(*arguments), shown))

    def layout(self, counts):
        """A buffer whose blocks lie in any order, with gaps."""
        order, starts, end = self.own.sample(range(len(counts)), len(counts)), {}, 0
        for place in order:
            starts[place] = end + self.own.randrange(2)
            end = starts[place] + counts[place]
        return [self.data(end + 1), (counts, [starts[place] for place in sorted(starts)])]

    def messages(self):
        comm, own = self.comm, self.own
        for _ in range(own.randrange(1, 5)):
            source, dest, tag = (own.randrange(n) for n in (comm.size, comm.size, 3))
            sent, room = self.data(own.choice([0, 1, 5, 9000])), self.data(9000)
            send, wanted = own.choice([comm.Isend, comm.Issend]), own.choice([tag, MPI.ANY_TAG])
            if comm.rank == source:
                self.open.append((send(sent, dest, tag), None))
            if comm.rank == dest:
                self.open.append((comm.Irecv(room, source, wanted), room))

    def moving(self):
        comm, own = self.comm, self.own
        table = [[own.randrange(4) for _ in range(comm.size)] for _ in range(comm.size)]
        root, name = own.randrange(comm.size), own.choice(["Bcast", "Gatherv", "Scatterv", "All"])
        many, one = self.layout(table[0]), self.data(table[0][comm.rank])
        if name == "Bcast":
            self.make(name, many[0], root, shown=many[0])
        elif name == "Gatherv":
            self.make(name, one, many, root, shown=many[0])
        elif name == "Scatterv":
            self.make(name, many, one, root, shown=one)
        else:
            self.make("Allgatherv", one, many, shown=many[0])
            sent, room = self.layout(table[comm.rank]), self.layout([x[comm.rank] for x in table])
            self.make("Alltoallv", sent, room, shown=room[0])

    def reducing(self):
        comm, own = self.comm, self.own
        ops = [MPI.SUM, MPI.PROD] + [MPI.MAX, MPI.MIN] * (self.dtype != "D")
        op = own.choice(ops + [MPI.BXOR, MPI.BOR] * (self.dtype in "hilB"))
        name, length = own.choice(["Allreduce", "Reduce", "Scan", "scatter"]), own.randrange(1, 5)
        room = self.data(length)
        if name == "scatter":
            self.make("Reduce_scatter_block", self.data(length * comm.size), room, op, shown=room)
        else:
            root = [own.randrange(comm.size)] * (name == "Reduce")
            self.make(name, self.data(length), room, op, *root, shown=room)

    def objects(self):
        comm, value = self.comm, [MPI.COMM_WORLD.rank] * self.own.randrange(3)
        name = self.own.choice(["bcast", "gather", "allgather", "allreduce", "scan", "exscan"])
        self.results.append([name, repr(getattr(comm, name)(value))])

    def split(self):
        choices = [(self.own.randrange(2), self.own.randrange(3)) for _ in range(self.comm.size)]
        self.comms.append(self.comm.Split(*choices[self.comm.rank]))
        self.results.append(["Split", self.comms[-1].rank, self.comms[-1].size])

    def finish(self):
        requests = [request for request, _ in self.open]
        way = self.own.choice(["Waitall", "Waitany", "Waitsome", "Testall", "Testany", "Testsome"])
        while any(requests):
            getattr(MPI.Request, way)(requests)
        self.results += [[repr(shown), str(np.sum(shown))] for _, shown in self.open]
        self.open = []


results = {f"seed {seed}": Program(seed).run() for seed in SEEDS}
Path(sys.argv[1], f"{MPI.COMM_WORLD.rank}.json").write_text(json.dumps(results))
