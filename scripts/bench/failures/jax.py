"""JAX's `shard_map`. Devices run one program, so they differ by their data or by a branch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify, io_callback
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from failures.mistakes import PLANTED, differ_only_in_data, stall

LACKS = {"send", "recv"}


class Peer:
    def __init__(self, folder):
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_enable_x64", True)
        self.mesh = Mesh(np.array(jax.devices()), ["i"])

    def prepare(self, programs):
        if differ_only_in_data(programs):
            return partial(self._on_shards, [call for (call,) in programs])

        def step():
            branches = [partial(trace, program, rank) for rank, program in enumerate(programs)]
            return lax.switch(lax.axis_index("i"), branches)[None]

        compiled = jax.jit(checkify.checkify(self._mapped(step, ()))).lower().compile()

        def run():
            error, totals = compiled()
            error.throw()
            return totals.block_until_ready().tolist()

        return run

    def _on_shards(self, calls):
        shards = [
            jax.device_put(c.input(rank), jax.devices()[rank]) for rank, c in enumerate(calls)
        ]
        shape, sharding = (sum(map(len, shards)),), NamedSharding(self.mesh, P("i"))
        x = jax.make_array_from_single_device_arrays(shape, sharding, shards)
        step = self._mapped(lambda x: communicate(calls[0], x, None).sum()[None], P("i"))
        return jax.jit(step)(x).tolist()

    def _mapped(self, fn, specs):
        return jax.shard_map(fn, mesh=self.mesh, in_specs=specs, out_specs=P("i"), check_vma=False)


def trace(program, rank):
    total = jnp.zeros(())
    for call in program:
        x = call.input(rank) + (0 * total).astype(call.dtype)  # keeps the calls in order
        total += communicate(call, x, rank).sum()
    return total


def communicate(call, x, rank):
    match call.kind:
        case "all_reduce":
            return {"sum": lax.psum, "max": lax.pmax}[call.op](x, "i")
        case "all_gather":
            return lax.all_gather(x, "i")
        case "broadcast":  # it has none on the CPU, and this is the usual spelling
            return lax.psum(x * (rank == call.root), "i")
        case "fail":
            checkify.check(x.sum() < 0, PLANTED)
            return x
        case "stall":
            return io_callback(lambda x: stall() or x, jax.typeof(x), x)
