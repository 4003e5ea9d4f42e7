"""mpi4py forms of the planted bugs. `bugs.py NAME` runs one, and `bugs.py NAME twin` its fix."""

import random
import sys

import numpy as np

CASES = {}


def case(family, kind, ranks=3, **options):
    def register(program):
        CASES[program.__name__] = family, kind, {"devices": ranks, **options}, program
        return program

    return register


@case("invalid parameter", "error")
def root_past_the_end(bug):
    return comm.bcast(rank, root=size if bug else size - 1)


@case("invalid parameter", "error")
def neighbour_past_the_end(bug):
    if bug or rank + 1 < size:
        comm.send(1, rank + 1)
    return comm.recv(source=rank - 1) if rank else None


@case("resource leak", "mismatch")
def sends_never_waited_for(bug):
    sending = comm.isend(1, (rank + 1) % size)
    return comm.recv(), None if bug else sending.wait()


@case("resource leak", "mismatch")
def slower_reply_left_open(bug):
    if rank:
        return comm.send("the same", 0)
    replies = [comm.irecv(source=source) for source in (1, 2)]
    index, first = MPI.Request.waitany(replies)
    replies[1 - index].test() if bug else replies[1 - index].wait()
    return first


@case("request life cycle", "nondeterminism", ranks=2, sends="buffered")
def cancelled_and_then_waited_for(bug):
    if rank:
        comm.send("sent long ago", 0)
    comm.barrier()
    if rank:
        return None
    receiving, status = comm.irecv(source=1), MPI.Status()
    receiving.cancel()
    message = receiving.wait(status)
    late = comm.recv(source=1) if status.Is_cancelled() else message
    return message if bug else late


@case("local concurrency", "shared_write")
def gradient_zeroed_while_it_is_summed(bug):
    gradient, total = np.ones(2), np.zeros(2)
    summing = comm.Iallreduce(gradient if bug else gradient.copy(), total)
    gradient[:] = 0
    summing.Wait()
    return total


@case("local concurrency", "shared_write")
def out_cleared_before_the_wait(bug):
    total = np.zeros(2)
    summing = comm.Iallreduce(np.ones(2), total)
    comm.barrier() if bug else summing.Wait()
    total[0] = 0
    summing.Wait()
    return total


@case("local concurrency", "error", ranks=2)
def halo_read_before_the_wait(bug):
    halo = np.ones(1)
    requests = [comm.Irecv(halo, 1 - rank), comm.Isend(np.ones(1), 1 - rank)]
    MPI.Request.Waitall([] if bug else requests)
    value = halo[0]
    MPI.Request.Waitall(requests)
    assert value == 1


@case("parameter matching", "mismatch")
def uneven_shards_summed(bug):
    rows = np.array_split(np.arange(10.0), size)[rank]
    total = rows if bug else rows.sum(keepdims=True)
    comm.Allreduce(MPI.IN_PLACE, total)
    return total


@case("parameter matching", "mismatch")
def integer_zero_on_one_device(bug):
    total = np.array([0.5 if rank else 0 if bug else 0.0])
    comm.Allreduce(MPI.IN_PLACE, total)
    return total


@case("parameter matching", "mismatch", ranks=2)
def integers_received_as_floats(bug):
    room = np.zeros(2, float if bug else int)
    comm.Recv(room, 0) if rank else comm.Send(np.arange(2), 1)
    return room


@case("parameter matching", "mismatch")
def each_its_own_root(bug):
    return comm.bcast(rank, root=rank if bug else 0)


@case("call ordering", "error")
def gradients_in_the_order_of_a_set(bug):
    gradients = {"w": 1, "b": 10, "scale": 100}
    names = set(gradients) if bug else sorted(gradients)
    totals = {name: comm.allreduce(gradients[name]) for name in names}
    assert totals == {name: size * value for name, value in gradients.items()}


@case("call ordering", "deadlock")
def everybody_receives_first(bug):
    if rank == 0 and not bug:
        comm.send(0, 1)
        return comm.recv()
    got = comm.recv()
    comm.send(got + 1, (rank + 1) % size)
    return got


@case("call ordering", "deadlock")
def one_batch_fewer(bug):
    batches = np.array_split(np.arange(4.0), size)[rank]
    count = len(batches) if bug else comm.allreduce(len(batches), MPI.MAX)
    return sum(comm.allreduce(batches[i : i + 1].sum()) for i in range(count))


@case("call ordering", "deadlock")
def only_the_logger_reduces(bug):
    return comm.allreduce(1.0) if rank == 0 or not bug else None


@case("call ordering", "mismatch")
def last_message_unread(bug):
    if rank:
        return comm.send(1, 0)
    return [comm.recv(source=source) for source in range(1, size - bug)]


@case("message race", "error")
def size_then_data(bug):
    if rank:
        comm.send(rank, 0)
        comm.send(np.ones(rank), 0)
        return
    for _ in range(2):
        status = MPI.Status()
        length = comm.recv(status=status)
        assert np.shape(comm.recv(source=ANY if bug else status.source)) == (length,)


@case("message race", "nondeterminism")
def results_in_arrival_order(bug):
    if rank:
        return comm.send(rank, 0)
    return [comm.recv(source=ANY if bug else source) for source in (1, 2)]


@case("message race", "nondeterminism", ranks=4)
def floats_summed_as_they_come(bug):
    if rank:
        return comm.send([1e16, -1e16, 1.0][rank - 1], 0)
    total = 0.0
    for source in 1, 2, 3:
        total += comm.recv(source=ANY if bug else source)
    return total


@case("message race", "deadlock")
def wildcard_takes_the_wrong_message(bug):
    if rank:
        return comm.send(rank, 0)
    return comm.recv(source=ANY if bug else 1), comm.recv(source=2)


@case("message race", "error")
def stop_overtakes_the_data(bug):
    if rank == 0:
        return comm.send("data", 2), comm.send("go", 1)
    if rank == 1:
        return comm.recv(source=0), comm.send("stop", 2)
    assert [comm.recv(source=ANY if bug else source) for source in (0, 1)] == ["data", "stop"]
    return None


@case("message race", "mismatch", sends="buffered")
def drained_after_a_barrier(bug):
    if rank:
        comm.send(rank, 0)
    total, left = 0, comm.allreduce(int(rank > 0))
    while rank == 0 and (comm.iprobe() if bug else left):
        total, left = total + comm.recv(), left - 1
    return total


@case("buffering hazard", "buffering", ranks=2)
def both_send_first(bug):
    if not bug:
        return comm.sendrecv(rank, 1 - rank)
    comm.send(rank, 1 - rank)
    return comm.recv()


@case("buffering hazard", "buffering", ranks=2)
def tags_read_backwards(bug):
    if rank:
        return [comm.send(1, 0, tag) for tag in (1, 2)]
    return [comm.recv(source=1, tag=tag) for tag in ((2, 1) if bug else (1, 2))]


@case("buffering hazard", "buffering", ranks=2)
def message_across_a_barrier(bug):
    if rank:
        comm.send(1, 0)
    elif not bug:
        comm.recv()
    comm.barrier()
    if bug and not rank:
        comm.recv()


@case("replica drift", "error")
def weights_drawn_on_each_device(bug):
    weight = random.random()
    assert len(set(comm.allgather(weight if bug else comm.bcast(weight)))) == 1


@case("work stealing", "error")
def last_task_done_twice(bug):
    if rank:
        comm.send(rank, 0)
        return comm.allreduce(comm.recv(source=0))
    tasks, total, thieves = [1, 10, 100], 0, 2

    def serve():
        thief = comm.recv()
        comm.send(tasks.pop() if tasks else 0, thief)
        return thieves - 1

    while tasks:
        task = tasks[0] if bug else tasks.pop(0)
        if thieves and comm.iprobe():
            thieves = serve()
        total += task
        del tasks[:bug]
    while thieves:
        thieves = serve()
    assert comm.allreduce(total) == 111
    return 111


@case("termination detection", "mismatch", sends="buffered")
def token_passes_work_in_flight(bug):
    after, was_active, in_flight = (rank + 1) % size, False, 0
    if rank == 0:
        comm.send(("work",), 2)
        was_active, in_flight = True, 1
        comm.send(("token", False, 0), after)
    while (message := comm.recv())[0] != "stop":
        if message[0] == "work":
            was_active, in_flight = True, in_flight - 1
            continue
        is_dirty, count, was_active = message[1] or was_active, message[2] + in_flight, False
        if rank:
            comm.send(("token", is_dirty, count), after)
        else:
            comm.send(("token", False, 0) if is_dirty or (count and not bug) else ("stop",), after)
    if rank:
        comm.send(("stop",), after)


@case("parameter server", "nondeterminism")
def fast_worker_counts_twice(bug):
    weight = 1
    for _ in range(2):
        if rank:
            weight = comm.sendrecv((rank, rank * weight), 0)
            continue
        total, waiting = 0, []
        for _ in range(2):
            worker, gradient = comm.recv()
            total += gradient
            comm.send(weight, worker) if bug else waiting.append(worker)
        weight = 2 * weight + total
        for worker in waiting:
            comm.send(weight, worker)
    return weight


@case("two or more switches", "error")
def strict_alternation(bug):
    if rank:
        return [comm.send(rank, 0) for _ in range(3)]
    order = [comm.recv(source=ANY if bug else source) for source in (1, 1, 1, 2, 2, 2)]
    assert order != [1, 2, 1, 2, 1, 2]
    return None


if __name__ == "__main__":
    from mpi4py import MPI

    comm, ANY = MPI.COMM_WORLD, MPI.ANY_SOURCE
    rank, size = comm.rank, comm.size
    sys.stdout.write(f"{rank}: {CASES[sys.argv[1]][-1](bug=sys.argv[2:] != ['twin'])}\n")
