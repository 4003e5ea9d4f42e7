"""TensorFlow's parallel device. Devices differ by data or a branch; a number is an instance key."""

from functools import partial

import tensorflow as tf
from peers.tensorflow import pack, parallel_device

from failures.mistakes import PLANTED, differ_only_in_data, stall

LACKS = {"send", "recv"}


class Peer:
    def __init__(self, folder):
        self.device = parallel_device(2)

    def prepare(self, programs):
        if differ_only_in_data(programs):
            return partial(self._on_components, [call for (call,) in programs])

        @tf.function(autograph=False)
        def step(rank):
            return tf.cond(rank == 0, lambda: trace(programs[0], 0), lambda: trace(programs[1], 1))

        ranks = self.device.device_ids
        traced = step.get_concrete_function(tf.TensorSpec([], tf.int32))

        def run():
            with self.device:
                totals = traced(ranks)
            return [float(total) for total in self.device.unpack(totals)]

        return run

    def _on_components(self, calls):
        x = pack(self.device, [call.input(rank) for rank, call in enumerate(calls)])
        with self.device:
            totals = communicate(calls[0], x, None)
        return [float(total.numpy().sum()) for total in self.device.unpack(totals)]


def trace(program, rank):
    total = tf.zeros([])
    for call in program:
        with tf.control_dependencies([total]):  # keeps the calls in order
            received = communicate(call, tf.constant(call.input(rank)), rank)
        total += tf.cast(tf.reduce_sum(received), tf.float32)
    return total


def communicate(call, x, rank):
    ops, group = tf.raw_ops, {"group_size": 2, "group_key": 1, "instance_key": call.number}
    match call.kind:
        case "all_reduce":
            merge = {"sum": "Add", "max": "Max"}[call.op]
            return ops.CollectiveReduceV2(
                input=x, ordering_token=[], merge_op=merge, final_op="Id", **group
            )
        case "all_gather":
            return ops.CollectiveGatherV2(input=x, ordering_token=[], **group)
        case "broadcast" if rank == call.root:
            return ops.CollectiveBcastSendV2(input=x, **group)
        case "broadcast":
            return ops.CollectiveBcastRecvV2(shape=x.shape, T=x.dtype, **group)
        case "fail":
            action = tf.debugging.Assert(False, [PLANTED])
        case "stall":
            action = tf.py_function(stall, [], [])
    with tf.control_dependencies([action]):
        return tf.identity(x)
