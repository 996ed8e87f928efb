"""What the optimizers that take per-example gradients share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._display import path_keys
from perex._forms.factored import is_factored
from perex._forms.layout import Shape
from perex._forms.provenance import Source, source_of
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


class Shapes:
    """Checks that an optimizer's updates are `[B, *param]`, by the parameters that it was made for or is shown."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.seen: list[dict[tuple[str, ...], Shape]] = []  # one optimizer may serve several models

    def note(self, params: PyTree) -> None:
        if _shapes(params) not in self.seen:
            self.seen.append(_shapes(params))

    def check(self, updates: PyTree, record: Array, params: PyTree) -> None:
        """Refuses an averaged gradient, even one whose first axes happen to agree."""
        message = (
            f"perex.optim.{self.name} needs each example's gradient, with leaves [B, *param.shape], but got an "
            "averaged one, one with the examples on another axis, or one of other parameters. Compute it with "
            "perex.factored_grad in place of jax.grad, and put this optimizer first in any chain."
        )
        try:
            leaves, structure = flatten_deferred(updates)
        except ValueError as error:
            raise ValueError(message) from error
        got = _shapes(structure.unflatten(jax.ShapeDtypeStruct(leaf.leaf_shape, leaf.dtype) for leaf in leaves))
        known = self.seen if params is None else [_shapes(params)]
        is_known = not known or any(list(got.values()) == list(x.values()) or got.items() <= x.items() for x in known)
        if 1 + sum(map(len, got.values())) != len(record) or not is_known:
            raise ValueError(message)


def _shapes(params: PyTree) -> dict[tuple[str, ...], Shape]:
    return {path_keys(path): np.shape(x) for path, x in jax.tree.leaves_with_path(params) if _is_float(x)}


def sources(updates: PyTree) -> set[Source]:
    """What is known of the losses that the gradients are of."""
    return {x.source if is_factored(x) else source_of(x) for x in jax.tree.leaves(updates, is_leaf=is_factored)}


def in_own_dtype(result: PyTree, updates: PyTree) -> PyTree:
    """Casts to the parameters' dtypes, as `jax.grad` would, so that an optimizer's state keeps its own."""
    leaves, structure = jax.tree.flatten(updates, is_leaf=is_factored)

    def cast(x: Array, dtype: Any) -> Array:
        return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)

    return structure.unflatten(
        cast(x, jax.dtypes.canonicalize_dtype(leaf.dtype))
        for x, leaf in zip(jax.tree.leaves(result), leaves, strict=True)
    )
