"""One of two processes that each hold half a batch. `test_devices` starts them."""

import sys

import jax
import jax.numpy as jnp

import perex
from tests.reference import clipped_sum, close, loop, matrix, normal

if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    loss, w, x = lambda w, x: jnp.sin(x @ w).sum(), normal(16, 12) / 4, normal(8, 2, 16)
    g = matrix(loop(loss, w, x))
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    batch = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("data")), x[4 * rank : 4 * rank + 4])
    both = lambda w, x: (
        perex.clipped_grad(loss, max_norm=1.0, microbatch_size=4)(w, x),
        perex.grad_moments(loss)(w, x).variance,
    )
    clipped, variance = jax.jit(both, out_shardings=jax.NamedSharding(mesh, jax.P()))(w, batch)
    close(clipped, clipped_sum(g, 1.0))
    close(variance, g.var(0))
    jax.distributed.shutdown()
