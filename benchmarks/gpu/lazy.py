"""Estimates a lazy Adam step for an H100: `python -m benchmarks.gpu.lazy`, in the environment of `make estimate`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import perex
from benchmarks import studies
from benchmarks.gpu import h100

TABLE, BAGS = (10**7, 128), ((1024, 20), (16_384, 32))
ADAM = optax.adam(0.01)


def of_rows(rows: Array, targets: Array) -> Array:
    return ((rows.sum(1) - targets) ** 2).sum()


def with_optax(tx: optax.GradientTransformation, grad: Any, table: Array, state: Any, ids: Array, y: Array) -> Any:
    updates, state = tx.update(grad(lambda table: of_rows(table[ids], y))(table), state, table)
    return optax.apply_updates(table, updates), state


def by_hand(table: Array, state: Any, ids: Array, y: Array) -> Any:
    """Sorts the ids and takes a segment sum, which adds repeated ids in no fixed order."""
    rows = jax.grad(of_rows)(table[ids], y).reshape(ids.size, -1)
    ids, order = jax.lax.sort((ids.ravel(), jnp.arange(ids.size)), num_keys=1)
    segments = jnp.cumsum(jnp.diff(ids, prepend=ids[0]) != 0)
    summed = jax.ops.segment_sum(rows[order], segments, len(ids), indices_are_sorted=True)
    distinct = jnp.full_like(ids, len(table)).at[segments].set(ids, indices_are_sorted=True)
    hints = {"indices_are_sorted": True, "unique_indices": True}
    updates, new = ADAM.update(summed, jax.tree.map(lambda x: x.at[distinct].get(**hints) if x.ndim else x, state))
    state = jax.tree.map(lambda old, x: old.at[distinct].set(x, **hints) if x.ndim else x, state, new)
    return table.at[distinct].add(updates, **hints), state


STEPS = {
    "perex": partial(with_optax, perex.optim.lazy(ADAM), perex.sparse_grad),
    "Sorted by hand": by_hand,
    "Dense Optax": partial(with_optax, ADAM, jax.grad),
}


def main() -> None:
    parser = studies.parser(__doc__)
    parser.add_argument("--kernels", action="store_true", help="list the costliest kernels of each program")
    options, table, rows = parser.parse_args(), jax.ShapeDtypeStruct(TABLE, "float32"), []
    for bags in BAGS:
        batch = jax.ShapeDtypeStruct(bags, "int32"), jax.ShapeDtypeStruct((bags[0], TABLE[1]), "float32")
        args = table, jax.eval_shape(ADAM.init, table), *batch
        costs = [h100.estimate(step, *args, donate_argnums=(0, 1)) for step in STEPS.values()]
        rows.append([f"{batch[0].size:,}", *(cost.ms for cost in costs)])
        if options.kernels:
            print(*costs, sep="\n")
    studies.report(options, "lazy_h100", ["Ids", *(f"{name}, ms" for name in STEPS)], rows)


if __name__ == "__main__":
    main()
