"""What the optimizers that take per-example gradients share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from perex._numerics import PyTree
from perex._stats.trees import flatten_deferred


def rank_record(params: PyTree) -> Array:
    """An array whose *length* records the parameters' total rank.

    An optimizer is not always shown the parameters again, and a length, unlike a value, is known
    when tracing and survives a checkpoint.
    """
    return jnp.zeros(1 + sum(jnp.ndim(x) for x in jax.tree.leaves(params) if _is_float(x)), jnp.int8)


def _is_float(x: Any) -> bool:
    return isinstance(x, (float, complex)) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact))


def check_per_example(updates: PyTree, record: Array, name: str) -> None:
    """Refuses an averaged gradient, even one whose first axes happen to agree."""
    message = (
        f"perex.optim.{name} needs each example's gradient, but got an averaged one, or one of other parameters. "
        "Compute it with perex.factored_grad in place of jax.grad, and put this optimizer first in any chain."
    )
    try:
        leaves, _ = flatten_deferred(updates)
    except ValueError as error:
        raise ValueError(message) from error
    if 1 + sum(len(leaf.leaf_shape) for leaf in leaves) != len(record):
        raise ValueError(message)


def in_own_dtype(result: PyTree, updates: PyTree) -> PyTree:
    """Casts to the parameters' dtypes, as `jax.grad` would, so that an optimizer's state keeps its own."""
    leaves, structure = flatten_deferred(updates)

    def cast(x: Array, dtype: Any) -> Array:
        return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)

    return structure.unflatten(cast(x, leaf.dtype) for x, leaf in zip(jax.tree.leaves(result), leaves, strict=True))
