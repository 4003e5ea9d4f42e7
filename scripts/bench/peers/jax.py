"""JAX's `shard_map` on host devices, jitted, and waited for."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from peers.cases import CUTS, update, weights
from peers.ways import from_host

SPLIT, WHOLE = P("i"), P()


class Peer:
    def __init__(self, devices, folder):
        jax.config.update("jax_num_cpu_devices", devices)
        self.mesh = Mesh(np.array(jax.devices()), ["i"])

    def dispatch(self, case):
        yield self._way("jit", jnp.negative, SPLIT, self._split(case))

    def all_reduce(self, case):
        yield self._way("psum", lambda x: lax.psum(x, "i"), WHOLE, self._split(case))

    def all_gather(self, case):
        yield self._way("jit", lambda x: lax.all_gather(x, "i"), WHOLE, self._split(case))

    def all_to_all(self, case):
        yield self._way("jit", lambda x: lax.all_to_all(x, "i", 0, 0), SPLIT, self._split(case))

    def tree(self, case):
        def flattened(leaves):
            total = lax.psum(jnp.concatenate(leaves), "i")
            return [total[cut] for cut in CUTS]

        leaves = self._split(case)
        yield self._way("psum", lambda leaves: lax.psum(leaves, "i"), WHOLE, leaves)
        yield self._way("flattened", flattened, WHOLE, leaves)

    def training(self, case):
        def loss(start, images, labels):
            scores = jax.nn.log_softmax(jax.nn.relu(images @ start[0]) @ start[1])
            return -(scores * jax.nn.one_hot(labels, 10)).sum()

        def step(batch, start):
            return update(start, lax.psum(jax.grad(loss)(start, *batch), "i"))

        start = jax.device_put(weights(), NamedSharding(self.mesh, WHOLE))
        yield self._way("grad", step, WHOLE, self._split(case), start)

    def _split(self, case):
        whole = jax.tree.map(lambda *shards: np.concatenate(shards), *case.inputs())
        return jax.device_put(whole, NamedSharding(self.mesh, SPLIT))

    def _way(self, name, fn, out_specs, *args):
        in_specs = (SPLIT, WHOLE)[: len(args)]
        specs = {"in_specs": in_specs, "out_specs": out_specs, "check_vma": False}
        jitted = jax.jit(jax.shard_map(fn, mesh=self.mesh, **specs))

        def call():
            result = jitted(*args)
            # One program makes all the leaves, so they are ready together.
            (result[0] if isinstance(result, list) else result).block_until_ready()
            return result

        def unpack(result):
            shards = [leaf.addressable_shards for leaf in jax.tree.leaves(result)]
            return [[shard.data for shard in leaves] for leaves in zip(*shards, strict=True)]

        return from_host("jax", name, call, unpack)
