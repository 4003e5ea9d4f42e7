"""TensorFlow's parallel device. Its eager calls return when every component is done."""

import itertools

import tensorflow as tf
from tensorflow.python.distribute.parallel_device.parallel_device import ParallelDevice

from peers.cases import LEAVES, update, weights
from peers.ways import from_host


def parallel_device(count):
    logical = [tf.config.LogicalDeviceConfiguration()] * count
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    return ParallelDevice([f"/job:localhost/device:CPU:{rank}" for rank in range(count)])


def pack(device, values):
    components = []
    for name, value in zip(device.components, values, strict=True):
        with tf.device(name):
            components.append(tf.nest.map_structure(tf.identity, value))
    return device.pack(components)


class Peer:
    def __init__(self, devices, folder):
        self.device = parallel_device(devices)
        self.devices = devices
        self.keys = itertools.count(1)

    def dispatch(self, case):
        x = pack(self.device, case.inputs())
        yield self._way("raw op", lambda: tf.raw_ops.Neg(x=x))

    def all_reduce(self, case):
        x, add = pack(self.device, case.inputs()), self._adder()
        options = self._group_as_tensors() | {"merge_op": "Add", "final_op": "Id"}
        yield self._way("V1", lambda: add(x))
        yield self._way("V2", lambda: tf.raw_ops.CollectiveReduceV2(input=x, **options))

    def all_gather(self, case):
        x, old, new = pack(self.device, case.inputs()), self._group(), self._group_as_tensors()
        old["shape"] = [case.length]
        yield self._way("V1", lambda: tf.raw_ops.CollectiveGather(input=x, **old))
        yield self._way("V2", lambda: tf.raw_ops.CollectiveGatherV2(input=x, **new))

    def all_to_all(self, case):
        x, group = pack(self.device, case.inputs()), self._group_as_tensors()
        yield self._way("V2", lambda: tf.raw_ops.CollectiveAllToAllV2(input=x, **group))

    def tree(self, case):
        def flattened(add):
            return lambda leaves: tf.split(add(tf.concat(leaves, 0)), LEAVES)

        leaves, eager = pack(self.device, case.inputs()), flattened(self._adder())
        traced = tf.function(flattened(self._adder()), autograph=False)
        yield self._way("flattened", lambda: eager(leaves))
        yield self._way("flattened, tf.function", lambda: traced(leaves))

    def training(self, case):
        batch = pack(self.device, case.inputs())
        start = pack(self.device, [weights()] * self.devices)
        adders = [self._adder() for _ in start]

        @tf.function(autograph=False)
        def step(start, images, labels):
            with tf.GradientTape() as tape:
                tape.watch(start)
                scores = tf.nn.relu(images @ start[0]) @ start[1]
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores)
            own = tape.gradient(loss, start)
            return update(start, [add(leaf) for add, leaf in zip(adders, own, strict=True)])

        yield self._way("tf.function", lambda: step(start, *batch))

    def _group(self):
        """An instance key stands for one call with one shape, and may be used again and again."""
        return {"group_size": self.devices, "group_key": 1, "instance_key": next(self.keys)}

    def _group_as_tensors(self):
        return pack(self.device, [self._group()] * self.devices) | {"ordering_token": []}

    def _adder(self):
        options = self._group() | {"merge_op": "Add", "final_op": "Id", "subdiv_offsets": [0]}
        return lambda x: tf.raw_ops.CollectiveReduce(input=x, **options)

    def _way(self, name, call):
        way = from_host("tensorflow", name, call, lambda result: result)

        def results():
            with self.device:
                result = way.results()
            return self.device.unpack(result)

        def seconds(*counts):
            with self.device:  # entered once, outside the timing
                return way.seconds(*counts)

        return way._replace(results=results, seconds=seconds)
