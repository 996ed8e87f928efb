"""Replaces a quick result by a careful one, in the rare case that it has lost its digits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._forms.factored import map_examples
from perex._mesh import manual_axes, vary
from perex._numerics import PyTree

Update = Callable[..., Array]


def redo(lost: Array, quick: Array, update: Update, leaves: PyTree, *args: Any) -> Array:
    """Folds `update(result, part, number, *args)` into `quick`, for the examples that are `lost`.

    `part` holds entry `number` of each device's share of `leaves`. The careful and the quick result
    are one function, so `quick` gives the derivative.
    """
    return _redo(update, lost, quick, lax.stop_gradient((leaves, args)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _redo(update: Update, lost: Array, quick: Array, operands: Any) -> Array:
    # Unlike `cond`, a loop keeps `quick` in place, and is still skipped under `vmap`.
    (leaves, args), shards = operands, math.gcd(jax.device_count(), len(lost))
    pending = lost.reshape(shards, -1).any(0)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        pending, result = state
        number = jnp.argmax(pending)

        def entry(x: Array) -> Array:
            if shards == 1:
                return lax.dynamic_slice_in_dim(x, number, 1, allow_negative_indices=False)
            return lax.dynamic_index_in_dim(x.reshape(shards, -1, *x.shape[1:]), number, 1, keepdims=False)

        result = update(result, map_examples(entry, leaves), number, *args).astype(quick.dtype)
        return pending.at[number].set(False), vary(result, manual_axes([jax.typeof(quick)]))

    return lax.while_loop(lambda state: state[0].any(), step, (pending, quick))[1]


@_redo.defjvp
def _redo_jvp(update: Update, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _redo(update, *primals), tangents[1]
